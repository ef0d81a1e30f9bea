//! Just enough of Redis's protocol to look at a server without the code under test.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resp {
    Nil,
    Integer(i64),
    Bytes(Vec<u8>),
    List(Vec<Resp>),
}

impl Resp {
    pub fn text(&self) -> String {
        let Resp::Bytes(bytes) = self else { panic!("{self:?} is not a string") };
        String::from_utf8_lossy(bytes).into_owned()
    }

    pub fn integer(&self) -> i64 {
        let Resp::Integer(integer) = self else { panic!("{self:?} is not an integer") };
        *integer
    }

    pub fn list(&self) -> &[Resp] {
        let Resp::List(list) = self else { panic!("{self:?} is not a list") };
        list
    }
}

pub fn run(port: u16, login: &[String], command: &[&str]) -> Result<Resp, String> {
    let attempt = || {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_read_timeout(Some(super::PATIENCE))?;
        let mut stream = BufReader::new(stream);
        if !login.is_empty() {
            exchange(&mut stream, login)?;
        }
        exchange(&mut stream, command)
    };
    attempt().map_err(|error| error.to_string())
}

fn exchange(stream: &mut BufReader<TcpStream>, command: &[impl AsRef<str>]) -> io::Result<Resp> {
    let words: String =
        command.iter().map(AsRef::as_ref).map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    stream.get_mut().write_all(format!("*{}\r\n{words}", command.len()).as_bytes())?;
    read(stream)
}

fn read(stream: &mut impl BufRead) -> io::Result<Resp> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    let (kind, rest) = line.trim_end().split_at_checked(1).ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(match (kind, rest.parse::<i64>()) {
        ("+", _) => Resp::Bytes(rest.into()),
        (":", Ok(integer)) => Resp::Integer(integer),
        ("$" | "*", Ok(-1)) => Resp::Nil,
        ("$", Ok(length)) => {
            let mut bytes = vec![0; length as usize + 2];
            stream.read_exact(&mut bytes)?;
            bytes.truncate(length as usize);
            Resp::Bytes(bytes)
        }
        ("*", Ok(length)) => Resp::List((0..length).map(|_| read(stream)).collect::<Result<_, _>>()?),
        _ => return Err(io::Error::other(rest)),
    })
}
