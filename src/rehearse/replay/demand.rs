//! Measures the most that each bucket of a limit is asked for in one period, refused requests included.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use hashbrown::{HashMap, HashTable};

use crate::bucket::{Key, Limit, Shape};

/// A bucket remembers this many requests one by one. Past that, it merges those in the same such part of a period.
const PARTS: usize = 64;
/// The most buckets of one limit whose peaks are kept while they are idle.
const MAX_SAMPLE: usize = 50_000;
const MIN_SWEEP_SIZE: usize = 1024;
const MAX_BARS: u32 = 8;

/// The demand on one limit.
///
/// Every bucket in use is followed, so the highest peak is always known. Idle buckets are kept only if they are in a
/// sample, chosen by the hash of their key, which halves whenever it grows too large.
#[derive(Default)]
pub struct Demand {
    /// Idle buckets are moved out, so that the table which every request reads stays in the CPU's cache.
    buckets: HashTable<BucketDemand>,
    /// The peak of each sampled bucket, by its hash, as of when it was last moved out of `buckets`.
    idle_peaks: HashMap<u64, u64>,
    /// The sample has one bucket in two to the power of this.
    halvings: u32,
    sweep_at_size: usize,
    highest_peak: u64,
}

/// The demand on one bucket.
struct BucketDemand {
    hash: u64,
    peak: u64,
    /// The tokens of `newest` and `older` together.
    total: u64,
    newest: Part,
    older: VecDeque<Part>,
}

/// Tokens that count until the same time.
#[derive(Clone, Copy, Default)]
struct Part {
    until: i64,
    tokens: u64,
}

/// The peaks of a limit's buckets, in tokens a period.
#[derive(serde::Serialize)]
pub struct Peaks {
    pub buckets: u64,
    /// Whether all but `p100` is estimated from a sample of the buckets.
    pub sampled: bool,
    pub p50: u64,
    pub p99: u64,
    pub p100: u64,
    pub histogram: Vec<Bar>,
}

/// The number of buckets whose peak is in a range, both ends included.
#[derive(serde::Serialize)]
pub struct Bar {
    pub from: u64,
    pub to: u64,
    pub buckets: u64,
}

impl Demand {
    /// `now` must not go back from one call to the next.
    pub fn add(&mut self, key: &Key, limit: &Limit, tokens: u64, now: i64) {
        if self.buckets.len() >= self.sweep_at_size {
            self.sweep(now);
        }
        let hash = foldhash::quality::FixedState::default().hash_one(&key.0[..]);
        let entry = self.buckets.entry(hash, |bucket| bucket.hash == hash, |bucket| bucket.hash);
        let unused = || BucketDemand { hash, peak: 0, total: 0, newest: Part::default(), older: VecDeque::new() };
        let bucket = entry.or_insert_with(unused).into_mut();
        bucket.add(limit, tokens, now);
        self.highest_peak = self.highest_peak.max(bucket.peak);
    }

    fn sweep(&mut self, now: i64) {
        let idle = self.buckets.extract_if(|bucket| bucket.newest.until <= now);
        add_to_sample(&mut self.idle_peaks, self.halvings, idle.map(|bucket| (bucket.hash, bucket.peak)));
        while self.idle_peaks.len() > MAX_SAMPLE {
            self.halvings += 1;
            self.idle_peaks.retain(|&hash, _| is_sampled(hash, self.halvings));
        }
        self.sweep_at_size = (2 * self.buckets.len()).max(MIN_SWEEP_SIZE);
        // A sweep visits every slot, so the table must not keep the size of a past burst.
        self.buckets.shrink_to(2 * self.sweep_at_size, |bucket| bucket.hash);
    }

    pub fn peaks(&self) -> Peaks {
        let mut sample = self.idle_peaks.clone();
        add_to_sample(&mut sample, self.halvings, self.buckets.iter().map(|bucket| (bucket.hash, bucket.peak)));
        let mut peaks: Vec<_> = sample.into_values().collect();
        peaks.sort_unstable();
        let percentile = |percent: usize| {
            peaks.get((peaks.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or_default()
        };
        Peaks {
            buckets: (peaks.len() as u64) << self.halvings,
            sampled: self.halvings > 0,
            p50: percentile(50),
            p99: percentile(99),
            p100: self.highest_peak,
            histogram: self.histogram(&peaks),
        }
    }

    /// Each bar ends at a power of two, and the last at the highest peak.
    fn histogram(&self, sorted_peaks: &[u64]) -> Vec<Bar> {
        let Some(&lowest) = sorted_peaks.first() else { return Vec::new() };
        let exponent = |peak: u64| u64::BITS - peak.saturating_sub(1).leading_zeros();
        let (first, last) = (exponent(lowest), exponent(self.highest_peak));
        let step = (last - first + 1).div_ceil(MAX_BARS);
        let mut from = lowest;
        let bar = |exponent: u32| {
            let to = 2_u64.saturating_pow(exponent + step - 1).min(self.highest_peak);
            let sampled = sorted_peaks.iter().filter(|peak| (from..=to).contains(peak)).count() as u64;
            let buckets = (sampled << self.halvings).max((to == self.highest_peak).into());
            Bar { from: std::mem::replace(&mut from, to.saturating_add(1)), to, buckets }
        };
        (first..=last).step_by(step as usize).map(bar).collect()
    }
}

impl BucketDemand {
    /// A fixed window's demand is counted in its own windows. Any other is counted in every span of one period.
    fn add(&mut self, limit: &Limit, tokens: u64, now: i64) {
        let period = limit.period().micros() as i64;
        let is_window = matches!(limit.shape(), Shape::Window { .. });
        if self.newest.until <= now {
            let window_end = is_window.then(|| limit.counts_until(now)).flatten();
            (self.total, self.newest) = (0, Part { until: window_end.unwrap_or(now + period), tokens: 0 });
            self.older.clear();
        } else if !is_window {
            while let Some(oldest) = self.older.front().filter(|oldest| oldest.until <= now) {
                self.total = self.total.saturating_sub(oldest.tokens);
                self.older.pop_front();
            }
            let (until, part) = (now + period, period / PARTS as i64);
            if self.older.len() < PARTS || until / part != self.newest.until / part {
                self.older.push_back(std::mem::take(&mut self.newest));
            }
            self.newest.until = until;
        }
        self.newest.tokens = self.newest.tokens.saturating_add(tokens);
        self.total = self.total.saturating_add(tokens);
        self.peak = self.peak.max(self.total);
    }
}

fn add_to_sample(sample: &mut HashMap<u64, u64>, halvings: u32, peaks: impl Iterator<Item = (u64, u64)>) {
    for (hash, peak) in peaks.filter(|&(hash, _)| is_sampled(hash, halvings)) {
        let highest = sample.entry(hash).or_default();
        *highest = peak.max(*highest);
    }
}

/// It reads bits from the middle of the hash, since the table of buckets uses those at both ends.
fn is_sampled(hash: u64, halvings: u32) -> bool {
    (hash >> 28).trailing_zeros() >= halvings
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::bucket::{Algorithm, Period};

    const SECOND: i64 = 1_000_000;

    fn each_second(algorithm: Algorithm) -> Limit {
        Limit::new(algorithm, 10, Period::Micros(SECOND as u64), None)
    }

    fn peak(algorithm: Algorithm, times: &[i64]) -> u64 {
        let mut demand = Demand::default();
        times.iter().for_each(|&now| demand.add(&Key::from("k"), &each_second(algorithm), 1, now));
        demand.peaks().p100
    }

    #[test]
    fn only_a_fixed_window_splits_a_burst_at_its_edge() {
        let times = [SECOND - 2, SECOND - 1, SECOND, SECOND + 1, SECOND + 2];
        assert_eq!((peak(Algorithm::FixedWindow, &times), peak(Algorithm::TokenBucket, &times)), (3, 5));
    }

    #[test]
    fn a_peak_is_exact_when_small_and_never_too_low() {
        let mut random = StdRng::seed_from_u64(7);
        for count in [10, 100, 150, 1000, 3000] {
            let mut times: Vec<i64> = (0..count).map(|_| random.random_range(0..4 * SECOND)).collect();
            times.sort_unstable();
            let most_within = |span| {
                let starts = times.iter().enumerate();
                starts.map(|(at, start)| times[at..].partition_point(|&time| time < start + span) as u64).max().unwrap()
            };
            let least = most_within(SECOND);
            let most = if least <= 64 { least } else { most_within(SECOND + SECOND / 64) };
            assert!((least..=most).contains(&peak(Algorithm::TokenBucket, &times)), "{count} requests");
        }
    }

    #[test]
    fn a_bucket_that_comes_back_is_counted_once_with_its_highest_peak() {
        let (mut demand, limit) = (Demand::default(), each_second(Algorithm::TokenBucket));
        for (now, tokens) in (0..15_000).map(|number| (number, [2, 7, 3][number as usize / 5000])) {
            demand.add(&Key::from((now % 5000).to_string().as_str()), &limit, tokens, now * SECOND / 100);
        }
        let peaks = demand.peaks();
        assert_eq!((peaks.sampled, peaks.buckets, peaks.histogram[0].from, peaks.p100), (false, 5000, 7, 7));
    }

    #[test]
    fn idle_buckets_are_sampled_and_the_highest_peak_is_kept() {
        let (mut demand, limit) = (Demand::default(), each_second(Algorithm::TokenBucket));
        for number in 0..400_000 {
            let tokens = if number == 77 { 5000 } else { 1 + number % 10 / 7 * 4 };
            demand.add(&Key::from(number.to_string().as_str()), &limit, tokens, number as i64 * 1000);
            assert!(demand.buckets.len() < 3000 && demand.idle_peaks.len() <= MAX_SAMPLE);
        }
        let peaks = demand.peaks();
        assert_eq!((peaks.sampled, peaks.p50, peaks.p99, peaks.p100), (true, 1, 5, 5000));
        assert!(peaks.buckets.abs_diff(400_000) < 10_000 && peaks.histogram.len() <= 8);
    }
}
