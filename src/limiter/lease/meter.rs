//! How fast a lease is being spent.

use super::SECOND;

/// Demand is measured over windows of this length.
const WINDOW: i64 = SECOND / 4;

/// Tokens asked for a second. It follows a rise at once, and halves with each window after a fall.
pub struct Meter {
    rate: f64,
    tokens: i64,
    since: i64,
}

impl Meter {
    pub fn new(rate: f64, now: i64) -> Meter {
        Meter { rate, tokens: 0, since: now }
    }

    pub fn add(&mut self, tokens: i64, now: i64) {
        self.roll(now);
        self.tokens = self.tokens.saturating_add(tokens);
    }

    pub fn rate(&mut self, now: i64) -> f64 {
        self.roll(now);
        let elapsed = (now - self.since).max(WINDOW / 2);
        self.rate.max(self.tokens as f64 * SECOND as f64 / elapsed as f64)
    }

    fn roll(&mut self, now: i64) {
        let elapsed = now - self.since;
        if elapsed >= WINDOW {
            let recent = self.tokens as f64 * SECOND as f64 / elapsed as f64;
            let kept = 0.5f64.powf(elapsed as f64 / WINDOW as f64);
            *self = Meter { rate: recent.max(self.rate * kept + recent * (1.0 - kept)), tokens: 0, since: now };
        }
    }
}
