use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::{Entry, RateLimitOverride};
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest;
use envoy_types::pb::google::protobuf::UInt64Value;
use prost::Message;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::writer::Writer;
use super::{DecodeError, decode, override_period};
use crate::bucket::Period;
use crate::limiter::InvalidRequest;

fn text(random: &mut StdRng) -> String {
    let length = [0, 3, 127, 128, 20_000][random.random_range(0..5)];
    "é{:=x".chars().cycle().skip(random.random_range(0..5)).take(length).collect()
}

fn descriptor(random: &mut StdRng) -> RateLimitDescriptor {
    RateLimitDescriptor {
        entries: (0..random.random_range(0..4)).map(|_| Entry { key: text(random), value: text(random) }).collect(),
        limit: random
            .random_bool(0.3)
            .then(|| RateLimitOverride { requests_per_unit: random.random(), unit: random.random_range(1..=7) }),
        hits_addend: [None, Some(0), Some(random.random())][random.random_range(0..3)]
            .map(|value| UInt64Value { value }),
        is_negative_hits: random.random(),
    }
}

#[test]
fn reads_what_the_generated_types_write() {
    let random = &mut StdRng::seed_from_u64(1);
    for _ in 0..100 {
        let descriptors = (0..random.random_range(0..4)).map(|_| descriptor(random)).collect();
        let sent = RateLimitRequest { domain: text(random), descriptors, hits_addend: random.random() };
        let message = sent.encode_to_vec();
        let read = decode(&message).unwrap();
        assert_eq!((read.domain, read.hits), (sent.domain.as_bytes(), sent.hits_addend));
        assert_eq!(read.descriptors.len(), sent.descriptors.len());
        for (read, sent) in read.descriptors.iter().zip(&sent.descriptors) {
            let entries = sent.entries.iter().map(|entry| (entry.key.as_bytes(), entry.value.as_bytes()));
            assert!(read.entries.iter().map(|entry| (entry.key, entry.value)).eq(entries));
            assert_eq!((read.hits, read.refund), (sent.hits_addend.map(|hits| hits.value), sent.is_negative_hits));
            let limit =
                sent.limit.map(|limit| (limit.requests_per_unit, override_period(limit.unit as u64, None).unwrap()));
            assert_eq!(read.limit.map(|limit| (limit.count, limit.period)), limit);
        }
    }
}

#[test]
fn a_value_need_not_be_utf8_and_unknown_fields_are_skipped() {
    let message = b"\x0a\x01d\x7d\x01\x02\x03\x04\x12\x08\x0a\x06\x0a\x01k\x12\x01\xff";
    assert_eq!(decode(message).unwrap().descriptors[0].entries[0].value, b"\xff");
    assert!(matches!(decode(&message[..message.len() - 1]), Err(DecodeError::Malformed)));
}

#[test]
fn an_override_without_a_unit_is_an_error() {
    assert!(matches!(decode(b"\x12\x04\x12\x02\x08\x05"), Err(DecodeError::Invalid(InvalidRequest::OverrideUnit))));
}

#[test]
fn an_overrides_multiplier_lengthens_its_period_up_to_a_year() {
    let period = |unit: u8, multiplier: u8| {
        let message = [0x12, 10, 0x12, 8, 0x08, 5, 0x10, unit, 0x1a, 2, 0x08, multiplier];
        match decode(&message) {
            Err(DecodeError::Invalid(error)) => Err(error),
            request => Ok(request.unwrap().descriptors[0].limit.unwrap().period),
        }
    };
    let (minute, month, year, week) = (2, 5, 6, 7);
    assert_eq!((period(minute, 15), period(month, 3)), (Ok(Period::Micros(900_000_000)), Ok(Period::Months(3))));
    for (unit, multiplier) in [(minute, 0), (week, 53), (month, 13), (year, 2), (year, 127)] {
        assert_eq!(period(unit, multiplier), Err(InvalidRequest::OverridePeriod), "{unit} times {multiplier}");
    }
}

#[test]
fn nested_lengths_match_prost_at_every_width() {
    for length in [1, 127, 128, 16_383, 16_384] {
        let domain = "d".repeat(length);
        let mut out = Writer(Vec::new());
        out.text(1, &domain);
        assert_eq!(out.0, RateLimitRequest { domain, ..Default::default() }.encode_to_vec());
    }
}
