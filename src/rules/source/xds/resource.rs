//! Reads `RateLimitConfig` resources into the [model](crate::rules::model).

use std::collections::HashMap;
use std::hash::Hasher;

use bytes::Bytes;
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{Any, Struct, Value};
use envoy_types::pb::ratelimit::config::ratelimit::v3::{RateLimitPolicy, RateLimitUnit};
use prost::Message;
use siphasher::sip::SipHasher13;

use crate::rules::model::{Descriptor, DomainConfig, RateLimitBlock, Replaced};
use crate::rules::{Findings, LoadError, Origin, UNITS};

pub const TYPE_URL: &str = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig";
/// The longest rule that Envoy Gateway can make has 1,157 levels.
const MAX_DEPTH: usize = 1280;
const MAX_NODES: usize = 1_000_000;
/// The most that the depths of all nodes may add up to. Each compiled node holds its whole path.
const MAX_TOTAL_DEPTH: usize = 32_000_000;

/// A `RateLimitConfig` whose descriptors are still encoded. The order of the fields makes it sort by domain.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Resource {
    #[prost(string, tag = "2")]
    pub domain: String,
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    descriptors: Vec<Bytes>,
}

/// A `RateLimitDescriptor` whose children are still encoded. prost decodes only 100 levels at once, and a rule of
/// Envoy Gateway's can have over a thousand.
#[derive(Message)]
struct Node {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
    #[prost(message, optional, tag = "3")]
    rate_limit: Option<RateLimitPolicy>,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    descriptors: Vec<Bytes>,
    #[prost(bool, tag = "5")]
    shadow_mode: bool,
    #[prost(bool, tag = "6")]
    detailed_metric: bool,
    #[prost(bool, tag = "7")]
    quota_mode: bool,
    #[prost(message, optional, tag = "8")]
    metadata: Option<Struct>,
}

/// The resources of a response, sorted, since a controller sends them in any order.
pub fn unpack(resources: Vec<Any>) -> Result<Vec<Resource>, LoadError> {
    let unpack_one = |(index, Any { type_url, value })| {
        let decoded = match type_url == TYPE_URL {
            true => Resource::decode(Bytes::from(value)).map_err(|error| error.to_string()),
            false => Err(format!("its type is `{type_url}`")),
        };
        decoded.map_err(|cause| {
            let origin = Origin::whole(format!("resource {}", index + 1).as_ref());
            LoadError::one(origin, format!("this is not a RateLimitConfig: {cause}"), "correct the controller")
        })
    };
    let mut resources = (0usize..).zip(resources).map(unpack_one).collect::<Result<Vec<_>, _>>()?;
    resources.sort();
    Ok(resources)
}

pub fn read(resources: &[Resource], findings: &mut Findings) -> Vec<DomainConfig> {
    let (mut configs, mut reader) = (Vec::new(), Reader::default());
    for Resource { domain, name, descriptors } in resources {
        let origin = Origin::whole(if name.is_empty() { domain } else { name }.as_ref());
        reader.digest = SipHasher13::new();
        match reader.siblings(descriptors, 1) {
            Ok(descriptors) => {
                let (digest, domain) = (reader.digest.finish(), domain.clone());
                configs.push(DomainConfig { origin, digest, domain, descriptors, ..DomainConfig::default() });
            }
            Err(message) => {
                findings.error(origin, message, "correct the rules in the controller");
                break;
            }
        }
    }
    configs
}

/// Reads the nodes of one snapshot, and counts them against its bounds.
#[derive(Default)]
struct Reader {
    nodes: usize,
    total_depth: usize,
    digest: SipHasher13,
}

impl Reader {
    fn siblings(&mut self, encoded: &[Bytes], depth: usize) -> Result<Vec<Descriptor>, String> {
        self.nodes += encoded.len();
        self.total_depth += encoded.len() * depth;
        if depth > MAX_DEPTH && !encoded.is_empty() {
            return Err(format!("descriptors are nested more than {MAX_DEPTH} deep"));
        } else if self.nodes > MAX_NODES {
            return Err(format!("the snapshot has more than {MAX_NODES} descriptors"));
        } else if self.total_depth > MAX_TOTAL_DEPTH {
            return Err(format!("the depths of the snapshot's descriptors add up to more than {MAX_TOTAL_DEPTH}"));
        }
        self.digest.write(&(encoded.len() as u64).to_le_bytes());
        let mut siblings = Vec::with_capacity(encoded.len());
        for bytes in encoded {
            let mut node = Node::decode(bytes.clone()).map_err(|error| error.to_string())?;
            let children = std::mem::take(&mut node.descriptors);
            // The fields of a Struct are encoded in any order, so its JSON is hashed instead.
            let metadata = node.metadata.take().map(object).filter(|metadata| !metadata.is_empty());
            self.digest.write(&node.encode_length_delimited_to_vec());
            if let Some(metadata) = &metadata {
                self.digest.write(serde_json::json!(metadata).to_string().as_bytes());
            }
            siblings.push(Descriptor {
                key: node.key,
                value: Some(node.value).filter(|value| !value.is_empty()),
                // Envoy Gateway also sets it on the nodes above the limit, where it means nothing.
                shadow_mode: node.shadow_mode && node.rate_limit.is_some(),
                rate_limit: node.rate_limit.map(rate_limit),
                detailed_metric: node.detailed_metric,
                quota_mode: node.quota_mode,
                metadata,
                descriptors: self.siblings(&children, depth + 1)?,
                ..Descriptor::default()
            });
        }
        Ok(merge_equal(siblings))
    }
}

/// Joins siblings that have the same key and value, unless both have a limit. Envoy Gateway makes such a pair from two
/// rules that start with the same address range, and refusing it would hold back every other policy's changes too.
fn merge_equal(siblings: Vec<Descriptor>) -> Vec<Descriptor> {
    if siblings.len() < 2 {
        return siblings;
    }
    let mut first_seen = HashMap::with_capacity(siblings.len());
    let firsts =
        siblings.iter().enumerate().map(|(at, node)| *first_seen.entry((&node.key, &node.value)).or_insert(at));
    let repeats: Vec<_> = firsts.enumerate().filter(|(at, first)| at != first).collect();
    if repeats.is_empty() {
        return siblings;
    }
    let mut siblings: Vec<_> = siblings.into_iter().map(Some).collect();
    let mut joined = Vec::new();
    for (at, first) in repeats {
        let Ok([Some(earlier), repeat]) = siblings.get_disjoint_mut([first, at]) else { continue };
        if let Some(mut later) = repeat.take_if(|later| later.rate_limit.is_none() || earlier.rate_limit.is_none()) {
            let mut children = std::mem::take(&mut earlier.descriptors);
            children.append(&mut later.descriptors);
            if later.rate_limit.is_some() {
                *earlier = later;
            }
            earlier.descriptors = children;
            joined.push(first);
        }
    }
    joined.sort_unstable();
    joined.dedup();
    for first in joined {
        if let Some(node) = &mut siblings[first] {
            node.descriptors = merge_equal(std::mem::take(&mut node.descriptors));
        }
    }
    siblings.into_iter().flatten().collect()
}

fn rate_limit(policy: RateLimitPolicy) -> RateLimitBlock {
    let unit = RateLimitUnit::try_from(policy.unit).unwrap_or_default().as_str_name();
    RateLimitBlock {
        unit: UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).map(|&(_, period)| period),
        requests_per_unit: policy.requests_per_unit.into(),
        unlimited: policy.unlimited,
        name: Some(policy.name).filter(|name| !name.is_empty()),
        replaces: policy.replaces.into_iter().map(|replaced| Replaced { line: 0, name: replaced.name }).collect(),
        ..RateLimitBlock::default()
    }
}

fn object(object: Struct) -> serde_json::Map<String, serde_json::Value> {
    let mut map: serde_json::Map<_, _> = object.fields.into_iter().map(|(name, value)| (name, json(value))).collect();
    map.sort_keys();
    map
}

fn json(value: Value) -> serde_json::Value {
    match value.kind {
        None | Some(Kind::NullValue(_)) => serde_json::Value::Null,
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::StructValue(inner)) => object(inner).into(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(json).collect(),
    }
}
