//! What calls ask of a lease, which decides how large it is.

use super::SECOND;

/// The rate is measured over windows of this length.
const WINDOW: i64 = SECOND / 4;

pub struct Demand {
    /// The tokens that the latest charge needed.
    pub latest: i64,
    /// The largest charge that found too few tokens and that no renewal has covered yet.
    pub unmet: i64,
    /// Tokens a second, as of the last whole window.
    rate: f64,
    window_tokens: i64,
    window_start: i64,
}

impl Demand {
    pub fn new(rate: f64, now: i64) -> Demand {
        Demand { latest: 1, unmet: 0, rate, window_tokens: 0, window_start: now }
    }

    /// Counts a charge, whether or not it will be met.
    pub fn add(&mut self, need: i64, take: i64, now: i64) {
        self.roll(now);
        self.window_tokens = self.window_tokens.saturating_add(need.max(take));
        self.latest = need.max(1);
    }

    /// Tokens asked for each second. It follows a rise at once, and halves with each window after a fall.
    pub fn rate(&mut self, now: i64) -> f64 {
        self.roll(now);
        let elapsed = (now - self.window_start).max(WINDOW / 2);
        self.rate.max(self.window_tokens as f64 * SECOND as f64 / elapsed as f64)
    }

    /// The tokens that last for `horizon`. It is at most `most`, unless a single charge needs more.
    pub fn lease_size(&mut self, horizon: i64, most: i64, now: i64) -> i64 {
        let forecast = (self.rate(now) * horizon as f64 / SECOND as f64) as i64;
        forecast.max(2 * self.latest).min(most).max(self.latest).max(self.unmet)
    }

    fn roll(&mut self, now: i64) {
        let elapsed = now - self.window_start;
        if elapsed >= WINDOW {
            let recent = self.window_tokens as f64 * SECOND as f64 / elapsed as f64;
            let kept = 0.5f64.powf(elapsed as f64 / WINDOW as f64);
            self.rate = recent.max(self.rate * kept + recent * (1.0 - kept));
            (self.window_tokens, self.window_start) = (0, now);
        }
    }
}
