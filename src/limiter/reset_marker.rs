//! The key that tells when a bucket was last reset, so that usage from before the reset is not added to it later.
//!
//! It is stored as a pool, which never refills, and its usage is the time in milliseconds.

use crate::bucket::{Charge, Limit, Reading};

/// A charge that reads the marker of `bucket`, and changes nothing.
pub fn read(bucket: &Charge) -> Charge {
    // Nothing is owed for longer than a window. The eighth covers a month of 31 days.
    let period = bucket.limit.period().micros();
    Charge::new(bucket.key.with_suffix("#reset"), Limit::pool(period + period / 8), 0).report(0)
}

/// A charge that sets the marker of `bucket` to `now`.
pub fn write(bucket: &Charge, now: i64) -> Charge {
    read(bucket).raise_to(now / 1000)
}

/// The time of the reset in microseconds since the Unix epoch, or 0 if there was none.
pub fn time(reading: &Reading) -> i64 {
    reading.used.saturating_mul(1000)
}
