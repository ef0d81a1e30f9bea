//! The request decoder never panics, and reads whatever Envoy's generated types can write.
#![no_main]

use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest;
use prost::Message;
use tidegate::api::wire::{DecodeError, decode, override_period};
use tidegate::limiter::{Descriptor, MAX_DESCRIPTORS, MAX_ENTRIES, Override};
use tidegate::rules::Entry;

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    let ours = decode(message);
    if let Ok(request) = &ours {
        assert!(request.descriptors.len() <= MAX_DESCRIPTORS);
        assert!(request.descriptors.iter().all(|descriptor| descriptor.entries.len() <= MAX_ENTRIES));
    }
    let Ok(expected) = RateLimitRequest::decode(message) else { return };
    assert!(!matches!(ours, Err(DecodeError::Malformed)));

    let written = expected.encode_to_vec();
    match (decode(&written), descriptors(&expected)) {
        (Ok(request), Some(descriptors)) => {
            assert_eq!((request.domain, request.hits), (expected.domain.as_bytes(), expected.hits_addend));
            assert_eq!(request.descriptors, descriptors);
        }
        (Err(DecodeError::Invalid(_)), None) => {}
        (ours, _) => panic!("{:?} for {expected:?}", ours.err()),
    }
});

/// `None` if the request is past a bound, or has an override with no unit.
fn descriptors(request: &RateLimitRequest) -> Option<Vec<Descriptor<'_>>> {
    let mut descriptors = Vec::new();
    for descriptor in &request.descriptors {
        if descriptors.len() == MAX_DESCRIPTORS || descriptor.entries.len() > MAX_ENTRIES {
            return None;
        }
        let entries = descriptor.entries.iter();
        let limit = descriptor.limit.as_ref().map(|limit| {
            override_period(limit.unit as u64, None).map(|period| Override { count: limit.requests_per_unit, period })
        });
        descriptors.push(Descriptor {
            entries: entries.map(|entry| Entry { key: entry.key.as_bytes(), value: entry.value.as_bytes() }).collect(),
            hits: descriptor.hits_addend.as_ref().map(|hits| hits.value),
            refund: descriptor.is_negative_hits,
            limit: limit.transpose().ok()?,
        });
    }
    Some(descriptors)
}
