//! `RateLimitRequest`.

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::bucket::Period;
use crate::limiter::{Descriptor, InvalidRequest, MAX_DESCRIPTORS, MAX_ENTRIES, Override, Request};
use crate::rules::{self, Entry};

/// The units of rule files, under Envoy's numbers.
pub(super) const UNITS: [(Unit, Period); 7] = {
    let [second, minute, hour, day, week, month, year] = rules::UNITS;
    [
        (Unit::Second, second.1),
        (Unit::Minute, minute.1),
        (Unit::Hour, hour.1),
        (Unit::Day, day.1),
        (Unit::Week, week.1),
        (Unit::Month, month.1),
        (Unit::Year, year.1),
    ]
};

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the message is not a RateLimitRequest")]
    Malformed,
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
}

impl From<prost::DecodeError> for DecodeError {
    fn from(_: prost::DecodeError) -> Self {
        Self::Malformed
    }
}

/// A `RateLimitRequest`, borrowed from `message`. Its strings need not be UTF-8.
pub fn decode(message: &[u8]) -> Result<Request<'_>, DecodeError> {
    let mut request = Request::default();
    each_field(message, |field| {
        match field {
            Field::Bytes(1, domain) => request.domain = domain,
            Field::Bytes(2, _) if request.descriptors.len() == MAX_DESCRIPTORS => {
                return Err(InvalidRequest::TooManyDescriptors.into());
            }
            Field::Bytes(2, message) => request.descriptors.push(descriptor(message)?),
            Field::Number(3, hits) => request.hits = hits as u32,
            _ => {}
        }
        Ok(())
    })?;
    Ok(request)
}

/// The period of a `RateLimitUnit` number.
pub fn override_unit(number: u64) -> Result<Period, InvalidRequest> {
    UNITS.iter().find(|(unit, _)| *unit as u64 == number).map(|&(_, period)| period).ok_or(InvalidRequest::OverrideUnit)
}

fn descriptor(message: &[u8]) -> Result<Descriptor<'_>, DecodeError> {
    let mut descriptor = Descriptor::default();
    each_field(message, |field| {
        match field {
            Field::Bytes(1, _) if descriptor.entries.len() == MAX_ENTRIES => {
                return Err(InvalidRequest::TooManyEntries.into());
            }
            Field::Bytes(1, message) => descriptor.entries.push(entry(message)?),
            Field::Bytes(2, message) => {
                let [count, unit] = numbers(message)?;
                descriptor.limit = Some(Override { count: count as u32, unit: override_unit(unit)? });
            }
            Field::Bytes(3, message) => descriptor.hits = Some(numbers(message)?[0]),
            Field::Number(4, negative) => descriptor.refund = negative != 0,
            _ => {}
        }
        Ok(())
    })?;
    Ok(descriptor)
}

fn entry(message: &[u8]) -> Result<Entry<'_>, DecodeError> {
    let mut entry = Entry { key: &[], value: &[] };
    each_field(message, |field| {
        match field {
            Field::Bytes(1, key) => entry.key = key,
            Field::Bytes(2, value) => entry.value = value,
            _ => {}
        }
        Ok(())
    })?;
    Ok(entry)
}

/// Fields 1 and 2 of a message of numbers.
fn numbers(message: &[u8]) -> Result<[u64; 2], DecodeError> {
    let mut numbers = [0; 2];
    each_field(message, |field| {
        if let Field::Number(tag @ 1..=2, number) = field {
            numbers[tag as usize - 1] = number;
        }
        Ok(())
    })?;
    Ok(numbers)
}

enum Field<'a> {
    Number(u32, u64),
    Bytes(u32, &'a [u8]),
}

fn each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(Field<'a>) -> Result<(), DecodeError>,
) -> Result<(), DecodeError> {
    while !message.is_empty() {
        match decode_key(&mut message)? {
            (tag, WireType::Varint) => visit(Field::Number(tag, decode_varint(&mut message)?))?,
            (tag, WireType::LengthDelimited) => {
                let length = decode_varint(&mut message)? as usize;
                visit(Field::Bytes(tag, message.split_off(..length).ok_or(DecodeError::Malformed)?))?;
            }
            (tag, other) => skip_field(other, tag, &mut message, DecodeContext::default())?,
        }
    }
    Ok(())
}
