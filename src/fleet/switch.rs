//! A domain's kill switch. Redis and every replica hold a copy, and the one set last wins.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::rules::Mode;

/// What an operator can turn the switch to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    /// Decide and count as usual, then answer OK
    Shadow,
    /// Answer OK without touching the store
    Off,
    /// Follow the rule files again
    #[default]
    Clear,
}

impl Position {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shadow => "shadow",
            Self::Off => "off",
            Self::Clear => "clear",
        }
    }

    pub fn mode(self) -> Option<Mode> {
        match self {
            Self::Shadow => Some(Mode::Shadow),
            Self::Off => Some(Mode::Off),
            Self::Clear => None,
        }
    }
}

/// `Clear` is stored like the others, so that it outranks the older copy of a replica that missed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Switch {
    position: Position,
    /// Microseconds on Redis's clock.
    set_at: i64,
}

impl Switch {
    pub fn encode(self) -> String {
        format!("{} {}", self.set_at, self.position.name())
    }

    pub fn decode(text: &str) -> Option<Switch> {
        let (set_at, position) = text.split_once(' ')?;
        Some(Switch { position: clap::ValueEnum::from_str(position, false).ok()?, set_at: set_at.parse().ok()? })
    }
}

/// This replica's copy.
#[derive(Default)]
pub(super) struct SwitchCopy {
    known: Option<Switch>,
    /// Set before Redis ever answered, so that its time on Redis's clock is not known yet.
    undated: Option<(Position, Instant)>,
    /// The last reading of Redis's clock.
    clock: Option<(i64, Instant)>,
}

impl SwitchCopy {
    pub fn position(&self) -> Position {
        let dated = self.known.map(|switch| switch.position);
        self.undated.map(|(position, _)| position).or(dated).unwrap_or_default()
    }

    pub fn age(&self, now: Instant) -> Option<Duration> {
        if let Some((_, set)) = self.undated {
            return Some(now - set);
        }
        let micros = self.redis_time(now)?.saturating_sub(self.known?.set_at);
        Some(Duration::from_micros(micros.try_into().unwrap_or(0)))
    }

    pub fn turn(&mut self, position: Position, now: Instant) {
        let Some(time) = self.redis_time(now) else {
            self.undated = Some((position, now));
            return;
        };
        // Redis's clock can step back, as after a failover.
        let set_at = self.known.map_or(time, |known| time.max(known.set_at.saturating_add(1)));
        self.known = Some(Switch { position, set_at });
    }

    /// Takes in what Redis holds, and returns what it should hold if that differs.
    pub fn merge(&mut self, stored: Option<Switch>, redis_now: i64, now: Instant) -> Option<Switch> {
        self.clock = Some((redis_now, now));
        if let Some((position, set)) = self.undated.take() {
            self.known = Some(Switch { position, set_at: redis_now - (now - set).as_micros() as i64 });
        }
        let set_at = |switch: Option<Switch>| switch.map(|switch| switch.set_at);
        if set_at(self.known) > set_at(stored) {
            return self.known;
        }
        self.known = stored;
        None
    }

    pub fn dated(&self) -> Option<Switch> {
        self.known
    }

    fn redis_time(&self, now: Instant) -> Option<i64> {
        self.clock.map(|(time, read)| time + (now - read).as_micros() as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000;

    fn stored(position: Position, second: i64) -> Option<Switch> {
        Some(Switch { position, set_at: second * SECOND })
    }

    #[test]
    fn is_written_back_to_an_empty_redis() {
        let (mut copy, now) = (SwitchCopy::default(), Instant::now());
        assert_eq!(copy.merge(stored(Position::Off, 10), 11 * SECOND, now), None);
        assert_eq!(copy.merge(None, 12 * SECOND, now), stored(Position::Off, 10));
        assert_eq!(copy.position(), Position::Off);
        assert_eq!(copy.age(now), Some(Duration::from_secs(2)));
    }

    #[test]
    fn a_clear_outranks_an_older_copy_on_either_side() {
        let (mut copy, now) = (SwitchCopy::default(), Instant::now());
        copy.merge(stored(Position::Off, 10), 11 * SECOND, now);
        assert_eq!(copy.merge(stored(Position::Clear, 20), 21 * SECOND, now), None);
        assert_eq!(copy.merge(stored(Position::Off, 10), 22 * SECOND, now), stored(Position::Clear, 20));
        assert_eq!(copy.position(), Position::Clear);
    }

    #[test]
    fn one_turned_in_an_outage_is_dated_when_it_was_turned() {
        for seen_redis in [true, false] {
            for (rival, winner) in [(104, Position::Off), (106, Position::Shadow)] {
                let (mut copy, start) = (SwitchCopy::default(), Instant::now());
                if seen_redis {
                    copy.merge(None, 100 * SECOND, start);
                }
                copy.turn(Position::Off, start + Duration::from_secs(5));
                assert_eq!(copy.position(), Position::Off);
                copy.merge(stored(Position::Shadow, rival), 160 * SECOND, start + Duration::from_secs(60));
                assert_eq!(copy.position(), winner);
            }
        }
    }

    #[test]
    fn turns_after_the_clock_has_stepped_back() {
        let (mut copy, now) = (SwitchCopy::default(), Instant::now());
        copy.merge(stored(Position::Off, 100), 50 * SECOND, now);
        copy.turn(Position::Clear, now);
        let offered = copy.merge(stored(Position::Off, 100), 51 * SECOND, now).unwrap();
        assert_eq!(offered.position, Position::Clear);
        assert_eq!(Switch::decode(&offered.encode()), Some(offered));
    }
}
