//! Reads and prints times and durations, which are counted in microseconds.

use std::time::Duration;

use jiff::Timestamp;

use crate::rules::parse_period;

/// The start of the year 2100. The embedded store's expiry times end a few years later.
pub const END_OF_TIME: i64 = 4_102_444_800_000_000;

/// Reads an RFC 3339 time, or an epoch time whose size tells its unit.
pub fn parse_instant(text: &str) -> Result<i64, &'static str> {
    let micros = match text.parse::<f64>() {
        Ok(seconds @ 1e8..1e11) => Some((seconds * 1e6).round() as i64),
        Ok(millis @ 1e11..1e14) => Some((millis * 1e3).round() as i64),
        Ok(micros @ 1e14..1e17) => Some(micros.round() as i64),
        Ok(nanos @ 1e17..) => Some((nanos / 1e3).round() as i64),
        Ok(_) => None,
        Err(_) => text.parse().ok().map(Timestamp::as_microsecond),
    };
    micros
        .filter(|micros| (0..END_OF_TIME).contains(micros))
        .ok_or("a time is RFC 3339 with its zone, such as 2027-01-31T23:50:00Z, or an epoch time, before the year 2100")
}

pub fn show_instant(micros: i64) -> String {
    Timestamp::from_microsecond(micros).unwrap_or_default().to_string()
}

/// Reads `15min`, `1.5s` or `1h 30min`. A month is 30 days and a year 365, as they are to a token bucket.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    if let (Ok(count), Ok(unit)) = (digits.parse::<u64>(), parse_period(&format!("1{unit}"))) {
        return Ok(Duration::from_micros(count.saturating_mul(unit.micros())));
    }
    // `humantime` has other lengths for months and years, and takes `M` for months.
    let has_long_unit = text.contains('M') || text.contains("mo") || text.replace("day", "").contains('y');
    let duration = humantime::parse_duration(text).ok().filter(|_| !has_long_unit);
    duration.ok_or("write a number and a unit, such as 100ms, 1.5s, 15min, 2h, 3day, 1month or 1year")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_time_is_the_same_instant() {
        let texts = ["2027-01-15T08:00:00.25Z", "2027-01-15 09:00:00.250+01:00", "1800000000.25", "1800000000250"];
        for text in texts.into_iter().chain(["1800000000250000", "1800000000250000000", "1.80000000025e9"]) {
            assert_eq!(parse_instant(text), Ok(1_800_000_000_250_000), "{text}");
        }
        for text in ["2027-01-15T08:00:00", "01/02/2027", "20270115", "20270115080000", "-5", "inf", "NaN", ""] {
            assert!(parse_instant(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_have_the_lengths_of_periods() {
        let day = 86_400_000;
        let forms = [("15m", 900_000), ("1.5s", 1500), ("1day 1ms", day + 1), ("0s", 0), ("1 month", 30 * day)];
        for (text, millis) in forms.into_iter().chain([("2years", 730 * day)]) {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["15", "15M", "1.5years", "-1s", "s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
