//! Sends the stats to statsd over TCP or UDP, or to DogStatsD.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::proto::Histogram;

use super::mogrifier::Mogrifier;
use super::{RESPONSE_TIME, StatDeltas, response_times, sanitize};
use crate::process::essential;
use crate::settings::parse::given;
use crate::telemetry::counts::Counts;
use crate::telemetry::gatherer::Gatherer;
use crate::telemetry::outage_log::OutageLog;
use crate::telemetry::settings::{StatsdProtocol, StatsdSettings, variable};

const IO_TIMEOUT: Duration = Duration::from_secs(2);
/// What fits an Ethernet frame.
const DATAGRAM_BYTES: usize = 1432;
/// The variables that Datadog's libraries turn into tags on every stat, and the tags' names.
const DATADOG_TAGS: [(&str, &str); 4] = [
    ("DD_ENTITY_ID", "dd.internal.entity_id"),
    ("DD_ENV", "env"),
    ("DD_SERVICE", "service"),
    ("DD_VERSION", "version"),
];

/// A handle on the statsd client. Its flushing thread ends when this is dropped.
pub struct Statsd(Arc<Mutex<StatsdClient>>);

/// Formats and sends what has been counted since the last flush.
struct StatsdClient {
    settings: StatsdSettings,
    mogrifiers: Vec<Mogrifier>,
    datadog_tags: Vec<(String, String)>,
    gatherer: Gatherer,
    deltas: StatDeltas,
    /// How many calls in each bucket of the response time have been sent.
    times_sent: Vec<u64>,
    outage_log: OutageLog,
}

impl Statsd {
    /// `None` unless the settings ask for statsd.
    pub fn start(
        settings: &StatsdSettings,
        counts: &Arc<Counts>,
        gatherer: &Gatherer,
    ) -> anyhow::Result<Option<Statsd>> {
        if !settings.enabled() {
            return Ok(None);
        }
        let keys = settings.use_dog_statsd_mogrifiers.iter().map(|key| key.trim());
        let keys = keys.filter(|key| settings.use_dog_statsd && !key.is_empty());
        let datadog_tag = |(name, tag): (&str, &str)| Some((tag.to_owned(), variable(name)?));
        let client = Arc::new(Mutex::new(StatsdClient {
            datadog_tags: DATADOG_TAGS.into_iter().filter_map(datadog_tag).collect(),
            settings: settings.clone(),
            mogrifiers: keys.map(Mogrifier::from_environment).collect::<Result<_, _>>()?,
            gatherer: gatherer.clone(),
            deltas: StatDeltas::new(counts),
            times_sent: Vec::new(),
            outage_log: OutageLog::new("stats to statsd"),
        }));
        let (weak, interval) = (Arc::downgrade(&client), settings.stats_flush_interval);
        essential::spawn_thread("statsd", move || {
            loop {
                thread::sleep(interval);
                let Some(client) = weak.upgrade() else { return };
                Statsd(client).flush();
            }
        })?;
        Ok(Some(Statsd(client)))
    }

    pub fn flush(&self) {
        let mut client = self.0.lock();
        let attempt = client.send();
        client.outage_log.report(&attempt);
    }
}

impl StatsdClient {
    fn send(&mut self) -> io::Result<()> {
        let host = given(&self.settings.statsd_host).unwrap_or("localhost").trim_matches(['[', ']']);
        let mut addresses: Vec<_> = (host, self.settings.statsd_port).to_socket_addrs()?.collect();
        // UDP cannot tell that nothing listens, and agents on `localhost` often listen on IPv4 alone.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let no_address = || io::Error::other("STATSD_HOST has no address");
        if self.settings.use_dog_statsd || self.settings.statsd_protocol == StatsdProtocol::Udp {
            return send_datagrams(*addresses.first().ok_or_else(no_address)?, &self.take_lines());
        }
        // Each flush connects before it takes the counts, so that none are lost while the server restarts.
        let mut stream = Err(no_address());
        for address in &addresses {
            stream = stream.or_else(|_| TcpStream::connect_timeout(address, IO_TIMEOUT));
        }
        let mut stream = stream?;
        stream.set_write_timeout(Some(IO_TIMEOUT))?;
        stream.write_all(self.take_lines().concat().as_bytes())
    }

    fn take_lines(&mut self) -> Vec<String> {
        let families = self.gatherer.gather();
        let increases = self.deltas.advance().into_iter().filter(|(_, increase)| *increase > 0);
        let mut lines: Vec<_> = increases.map(|(stat, increase)| self.line(&stat, &format!("{increase}|c"))).collect();

        // The n new calls in a histogram bucket are sent as one timing with a sample rate of 1/n.
        let times = response_times(&families).map(calls_by_millis).unwrap_or_default();
        self.times_sent.resize(times.len(), 0);
        for (bucket, (millis, calls)) in times.into_iter().enumerate() {
            let new = calls - std::mem::replace(&mut self.times_sent[bucket], calls);
            if new > 0 {
                lines.push(self.line(RESPONSE_TIME, &format!("{millis:.3}|ms|@{}", 1.0 / new as f64)));
            }
        }
        lines
    }

    fn line(&self, stat: &str, value: &str) -> String {
        let extra = self.settings.extra_tags.iter();
        if !self.settings.use_dog_statsd {
            let tags = extra.map(|(key, value)| format!(".__{key}={}", value.replace('.', "_")));
            return format!("{stat}{}:{value}\n", sanitize(&tags.collect::<String>()));
        }
        let renamed = self.mogrifiers.iter().find_map(|mogrifier| mogrifier.apply(stat));
        let (name, own) = renamed.unwrap_or_else(|| (stat.into(), Default::default()));
        let tags = self.datadog_tags.iter().map(|(key, value)| (key, value)).chain(extra).chain(&own);
        let tags = tags.map(|(key, value)| format!("{key}:{}", value.replace([',', '|', '\n'], "_")));
        let tags = tags.collect::<Vec<_>>().join(",");
        format!("{name}:{value}{}{tags}\n", if tags.is_empty() { "" } else { "|#" })
    }
}

/// The middle of each bucket, and the calls in it. Calls past the last bound count as that bound.
fn calls_by_millis(seconds: &Histogram) -> Vec<(f64, u64)> {
    let (mut bound, mut count, mut buckets) = (0.0, 0, Vec::new());
    for bucket in seconds.get_bucket() {
        buckets.push(((bound + bucket.upper_bound()) * 500.0, bucket.cumulative_count() - count));
        (bound, count) = (bucket.upper_bound(), bucket.cumulative_count());
    }
    buckets.push((bound * 1000.0, seconds.get_sample_count() - count));
    buckets
}

fn send_datagrams(address: SocketAddr, lines: &[String]) -> io::Result<()> {
    let socket = match address {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?,
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
    };
    let mut datagram = String::new();
    let mut lines = lines.iter().peekable();
    while let Some(line) = lines.next() {
        datagram.push_str(line);
        if lines.peek().is_none_or(|next| datagram.len() + next.len() > DATAGRAM_BYTES) {
            socket.send_to(datagram.as_bytes(), address)?;
            datagram.clear();
        }
    }
    Ok(())
}
