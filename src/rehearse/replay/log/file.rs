//! Reads the lines of one log, plain or gzipped, from a file or standard input.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use flate2::read::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const BUFFER_BYTES: usize = 64 << 10;
const MAX_LINE_BYTES: u64 = 1 << 20;

/// One line of a log.
pub enum Line<'a> {
    Text(&'a [u8]),
    TooLong,
}

/// An open log.
pub struct LogFile {
    name: String,
    file: Arc<File>,
    reader: BufReader<Box<dyn Read>>,
    line: Vec<u8>,
    line_number: u64,
}

impl LogFile {
    /// The path `-` is standard input.
    pub fn open(path: &Path) -> anyhow::Result<LogFile> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let open = || -> io::Result<_> {
            let file = if is_stdin { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
            let (file, mut magic) = (Arc::new(file), Vec::new());
            file.clone().take(2).read_to_end(&mut magic)?;
            let is_gzip = magic == GZIP_MAGIC;
            let bytes = Cursor::new(magic).chain(file.clone());
            Ok((file, if is_gzip { Box::new(MultiGzDecoder::new(bytes)) as Box<dyn Read> } else { Box::new(bytes) }))
        };
        let (file, bytes) = open().with_context(|| format!("cannot read {name}"))?;
        let reader = BufReader::with_capacity(BUFFER_BYTES, bytes);
        Ok(LogFile { name, file, reader, line: Vec::new(), line_number: 0 })
    }

    /// The next line, with no byte order mark and no space around it.
    pub fn next_line(&mut self) -> anyhow::Result<Option<Line<'_>>> {
        self.line.clear();
        self.line_number += 1;
        let mut read = || -> io::Result<_> {
            let length = self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)?;
            let is_cut = length as u64 == MAX_LINE_BYTES && !self.line.ends_with(b"\n");
            Ok(is_cut && self.reader.skip_until(b'\n')? > 0)
        };
        let is_too_long = read().with_context(|| format!("cannot read {}", self.place()))?;
        Ok(match &self.line[..] {
            [] => None,
            _ if is_too_long => Some(Line::TooLong),
            [0xef, 0xbb, 0xbf, text @ ..] | text => Some(Line::Text(text.trim_ascii())),
        })
    }

    /// The name and the number of the latest line.
    pub fn place(&self) -> String {
        format!("{}:{}", self.name, self.line_number)
    }

    /// The bytes that have been read and the file's size, unless it is a pipe.
    pub fn progress(&self) -> Option<(u64, u64)> {
        Some(((&*self.file).stream_position().ok()?, self.file.metadata().ok()?.len()))
    }
}
