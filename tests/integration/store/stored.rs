//! What the script leaves in Redis, and what it makes of what it finds there.

use bytes::Bytes;
use tidegate::bucket::Algorithm::{self, *};
use tidegate::bucket::{Charge, Limit, Period};
use tidegate::store::redis::Value;
use tidegate::store::redis::script::expiry_millis;

use super::twins::{SECOND, START, Twins, alone, key};

fn charge(algorithm: Algorithm, tokens: i64) -> Charge {
    Charge::new(key(algorithm), Limit::new(algorithm, 10, Period::Micros(100 * SECOND as u64), None), tokens)
}

fn value(stamp: [u8; 4], numbers: &[i64]) -> Bytes {
    stamp.into_iter().chain(numbers.iter().flat_map(|&number| (number as f64).to_le_bytes())).collect()
}

/// Later releases must go on reading these.
#[test]
fn format_1_is_written_and_read() {
    let twins = Twins::new(false);
    let then = START + 5 * SECOND;
    let formats = [
        (TokenBucket, 1, vec![2, then, (1 << 52) / 10_000_000 * 5_000_000]),
        (FixedWindow, 2, vec![2, then, START + 100 * SECOND]),
        (SlidingWindow, 3, vec![2, then, 0]),
        (SlidingLog, 4, vec![2, then, 5 * SECOND, 0, 0, 5 * SECOND, 0]),
    ];
    for (algorithm, shape, numbers) in formats {
        let charge = charge(algorithm, 1);
        twins.charge(&charge, START);
        twins.charge(&charge, then);
        let [_, low, middle, high] = charge.limit.stamp().to_le_bytes();
        let written = twins.command(vec!["GET".into(), charge.key.0.clone()]);
        assert_eq!(written, Value::Bytes(value([0x10 + shape, low, middle, high], &numbers)), "{algorithm:?}");

        twins.command(vec!["SET".into(), charge.key.0.clone(), value([0x10 + shape, 0, 0, 0], &numbers)]);
        let reply = twins.in_redis(&[alone(&charge)], None, then);
        assert_eq!((reply.damaged, reply.outcomes[0].as_ref().unwrap().readings[0].used), (0, 3), "{algorithm:?}");
    }
}

#[test]
fn a_damaged_key_starts_afresh_and_spoils_no_other() {
    let twins = Twins::new(false);
    let (bad, good) = (charge(TokenBucket, 1), charge(FixedWindow, 1));
    let not_a_number: Bytes = [0x11, 0, 0, 0].into_iter().chain([0xff; 24]).collect();
    let damages = [
        ("SET", "".into()),
        ("SET", "17".into()),
        ("SET", not_a_number),
        ("SET", value([0x11, 0, 0, 0], &[-5, START, 0])),
        ("SET", value([0x91, 0, 0, 0], &[5, START, 0])),
        ("LPUSH", "of another type".into()),
    ];
    for ((command, content), round) in damages.into_iter().zip(1..) {
        twins.command(vec!["DEL".into(), bad.key.0.clone()]);
        twins.command(vec![command.into(), bad.key.0.clone(), content]);
        let reply = twins.in_redis(&[alone(&good), alone(&bad), alone(&bad)], None, START);
        let used: Vec<i64> = reply.outcomes.iter().map(|outcome| outcome.as_ref().unwrap().readings[0].used).collect();
        assert_eq!((used, reply.damaged), (vec![round, 1, 2], u64::from(command == "SET")));
        assert!(twins.server.command(&["TTL", &bad.key.to_string()]).integer() > 0);
    }
}

#[test]
fn a_decision_past_its_deadline_does_nothing() {
    let twins = Twins::new(false);
    let decisions = [alone(&charge(TokenBucket, 1)), alone(&charge(SlidingLog, 1))];
    assert_eq!(twins.in_redis(&decisions, Some(START - 1), START).outcomes, [None, None]);
    assert!(twins.server.keys("rl:*").is_empty());
    assert!(twins.in_redis(&decisions, Some(START), START).outcomes.iter().all(Option::is_some));
}

#[test]
fn a_refusal_writes_nothing() {
    let twins = Twins::new(false);
    twins.charge(&charge(TokenBucket, 10), START);
    let writes = twins.server.calls("psetex");

    assert!(!twins.charge(&charge(TokenBucket, 1), START + SECOND).had_room);
    assert_eq!(twins.server.calls("psetex"), writes);
}

#[test]
fn a_token_bucket_expires_when_the_service_expects() {
    let twins = Twins::new(false);
    for (tokens, millis) in [(1, 100), (49, 100), (50, 150), (1000, 1100)] {
        let charge =
            Charge::new(key(tokens), Limit::new(TokenBucket, 1000, Period::Micros(SECOND as u64), None), tokens);
        twins.charge(&charge, START);
        let expires: i64 = twins.server.command(&["HGET", "expiries", &charge.key.to_string()]).text().parse().unwrap();
        assert_eq!(((expires - START) / 1000, expiry_millis(tokens as f64 * 1000.0) as i64), (millis, millis));
    }
}
