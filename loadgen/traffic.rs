//! Generates the requests. A request is encoded once, and each call only rewrites the digits of its tenant and route.

use std::str::FromStr;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry};
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use serde_json::json;

use super::RunError;

pub(super) const MAX_REQUEST_BYTES: usize = 64 << 20;

/// The endpoint that the calls go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Api {
    /// Envoy's RateLimitService
    Grpc,
    /// POST /v1/check, with the last descriptor's first two values as tenant and route
    Check,
    /// POST /json
    Json,
    /// GET through a proxy, with each entry as a header x-KEY
    Get,
}

/// How the calls are spread over the tenants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Distribution {
    /// Every tenant is as likely as any other
    Uniform,
    /// The Nth tenant is N times less likely than the first
    Zipf,
    /// One tenant makes every call
    Hot,
    /// Each tenant in turn
    Sequential,
}

/// A descriptor written as `key=value,key=value`, where a value may hold `{tenant}`, `{route}` or `{address}`.
#[derive(Clone, Debug)]
pub struct DescriptorPattern(Vec<(String, String)>);

impl DescriptorPattern {
    pub const TENANT_AND_ROUTE: &str = "tenant=tenant-{tenant},route=/orders/{route}";
}

impl FromStr for DescriptorPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let entry = |entry: &str| match entry.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() => Ok((key.trim().to_owned(), value.to_owned())),
            _ => Err("write it as key=value,key=value, such as tenant=t-{tenant},route=/export"),
        };
        if text.contains(char::is_control) {
            return Err("it holds a control character");
        }
        text.split(',').map(entry).collect::<Result<_, _>>().map(DescriptorPattern)
    }
}

/// Describes the content of the requests.
#[derive(Clone, Debug)]
pub struct Traffic {
    pub api: Api,
    pub domain: String,
    pub descriptors: Vec<DescriptorPattern>,
    pub tenants: u64,
    pub routes: u64,
    pub distribution: Distribution,
    /// A value that holds a placeholder is padded to this many bytes.
    pub value_size: usize,
    pub seed: u64,
}

/// Descriptors with their placeholders filled in.
type Descriptors<'a> = Vec<Vec<(&'a str, String)>>;

impl Traffic {
    fn fill(&self, tenant: u64, route: u64) -> Descriptors<'_> {
        let padded = |number: u64, count: u64| format!("{number:0width$}", width = digits(count) as usize);
        // Each octet starts with 1, which keeps the length fixed without leading zeros.
        let address = format!("10.1{:02}.1{:02}.1{:02}", tenant / 10_000 % 100, tenant / 100 % 100, tenant % 100);
        let (tenant, route) = (padded(tenant, self.tenants), padded(route, self.routes));
        let value = |pattern: &str| {
            let value = pattern.replace("{tenant}", &tenant).replace("{route}", &route).replace("{address}", &address);
            let padding = if value == pattern { 0 } else { self.value_size.saturating_sub(value.len()) };
            value + &"x".repeat(padding)
        };
        let entries = self.descriptors.iter().map(|descriptor| descriptor.0.iter());
        entries.map(|entries| entries.map(|(key, pattern)| (key.as_str(), value(pattern))).collect()).collect()
    }

    /// Encodes one request, as a length-prefixed gRPC message or a whole HTTP/1.1 request.
    fn encode(&self, authority: &str, tenant: u64, route: u64) -> Vec<u8> {
        let descriptors = self.fill(tenant, route);
        let post = |path: &str, body: serde_json::Value| {
            let body = body.to_string();
            let head = format!("POST {path} HTTP/1.1\r\nhost: {authority}\r\ncontent-type: application/json\r\n");
            format!("{head}content-length: {}\r\n\r\n{body}", body.len()).into_bytes()
        };
        match self.api {
            Api::Grpc => grpc_message(&self.domain, descriptors),
            Api::Check => {
                let mut body = json!({"domain": self.domain});
                for (field, (_, value)) in
                    ["tenant_id", "route_id"].iter().zip(descriptors.last().into_iter().flatten())
                {
                    body[field] = value.as_str().into();
                }
                post("/v1/check", body)
            }
            Api::Json => {
                let entry = |(key, value): &(&str, String)| json!({"key": key, "value": value});
                let descriptor = |entries: &Vec<_>| json!({"entries": Vec::from_iter(entries.iter().map(entry))});
                let descriptors = Vec::from_iter(descriptors.iter().map(descriptor));
                post("/json", json!({"domain": self.domain, "descriptors": descriptors}))
            }
            Api::Get => {
                const NOT_IN_A_NAME: &percent_encoding::AsciiSet =
                    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
                let entries = std::collections::BTreeMap::from_iter(descriptors.into_iter().flatten());
                let header = |(key, value)| format!("x-{}: {value}\r\n", utf8_percent_encode(key, NOT_IN_A_NAME));
                let headers = String::from_iter(entries.into_iter().map(header));
                format!("GET / HTTP/1.1\r\nhost: {authority}\r\n{headers}\r\n").into_bytes()
            }
        }
    }
}

fn grpc_message(domain: &str, descriptors: Descriptors<'_>) -> Vec<u8> {
    let descriptor = |entries: Vec<(&str, String)>| RateLimitDescriptor {
        entries: entries.into_iter().map(|(key, value)| Entry { key: key.into(), value }).collect(),
        ..Default::default()
    };
    let descriptors = descriptors.into_iter().map(descriptor).collect();
    let message = RateLimitRequest { domain: domain.into(), descriptors, hits_addend: 0 }.encode_to_vec();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat()
}

/// Returns how many digits the numbers from 0 to `count - 1` need.
fn digits(count: u64) -> u32 {
    count.saturating_sub(1).max(1).ilog10() + 1
}

/// For each digit of a number, least significant first, the offsets at which it appears in the encoded request.
struct DigitOffsets(Vec<Vec<usize>>);

impl DigitOffsets {
    /// Finds the offsets in any encoding, by changing one digit at a time and comparing the result with `zero`.
    fn find(count: u64, zero: &[u8], encode: impl Fn(u64) -> Vec<u8>) -> DigitOffsets {
        let changed = |other: Vec<u8>| (0..zero.len()).filter(|&at| zero[at] != other[at]).collect();
        DigitOffsets((0..digits(count)).map(|digit| changed(encode(10u64.pow(digit)))).collect())
    }

    fn write(&self, mut number: u64, request: &mut [u8]) {
        for offsets in &self.0 {
            for &at in offsets {
                request[at] = b'0' + (number % 10) as u8;
            }
            number /= 10;
        }
    }
}

/// Produces an endless series of encoded requests.
pub(super) struct RequestGenerator {
    request: Vec<u8>,
    tenant_offsets: DigitOffsets,
    route_offsets: DigitOffsets,
    tenants: u64,
    routes: u64,
    distribution: Distribution,
    zipf: Zipf<f64>,
    random: SmallRng,
    generated: u64,
}

impl RequestGenerator {
    pub fn new(traffic: &Traffic, authority: &str) -> Result<RequestGenerator, RunError> {
        let entries: usize = traffic.descriptors.iter().map(|descriptor| descriptor.0.len()).sum();
        if entries.saturating_mul(traffic.value_size) > MAX_REQUEST_BYTES {
            return Err(RunError::TooLarge);
        }
        let (tenants, routes) = (traffic.tenants.max(1), traffic.routes.max(1));
        let request = traffic.encode(authority, 0, 0);
        Ok(RequestGenerator {
            tenant_offsets: DigitOffsets::find(tenants, &request, |tenant| traffic.encode(authority, tenant, 0)),
            route_offsets: DigitOffsets::find(routes, &request, |route| traffic.encode(authority, 0, route)),
            request,
            tenants,
            routes,
            distribution: traffic.distribution,
            zipf: Zipf::new(tenants as f64, 1.0).expect("there is at least one tenant"),
            random: SmallRng::seed_from_u64(traffic.seed),
            generated: 0,
        })
    }

    pub fn next(&mut self) -> &[u8] {
        let tenant = match self.distribution {
            Distribution::Uniform => self.random.random_range(0..self.tenants),
            Distribution::Zipf => self.random.sample(self.zipf) as u64 - 1,
            Distribution::Hot => 0,
            Distribution::Sequential => self.generated % self.tenants,
        };
        self.generated += 1;
        self.tenant_offsets.write(tenant, &mut self.request);
        self.route_offsets.write(self.random.random_range(0..self.routes), &mut self.request);
        &self.request
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rewritten_digits_give_the_request_that_encoding_would() {
        for api in [Api::Grpc, Api::Check, Api::Json, Api::Get] {
            let traffic = Traffic {
                api,
                domain: "d0\"1".into(),
                descriptors: ["ip={address}", "tenant=é{tenant}-{tenant},route=/0/{route}"]
                    .map(|text| text.parse().unwrap())
                    .into(),
                tenants: 1001,
                routes: 1,
                distribution: Distribution::Sequential,
                value_size: 200,
                seed: 1,
            };
            let mut requests = RequestGenerator::new(&traffic, "host:1").unwrap();
            for tenant in (0..1001).chain([0]) {
                assert_eq!(requests.next(), traffic.encode("host:1", tenant, 0), "{api:?}, tenant {tenant}");
            }
        }
    }
}
