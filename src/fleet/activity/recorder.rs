//! Gathers the cores' samples into a window that moves with time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use parking_lot::Mutex;
use rand::rngs::SmallRng;

use super::sampler::{Core, Sampler};
use super::tally::{Tally, leaders};
use super::{Activity, BucketActivity, Counts, MAX_ROWS, RuleActivity, STEP, STEPS};
use crate::limiter::Observer;

/// The buckets that a finished step keeps in each ranking, shared out among the domains that had traffic.
pub(super) const STEP_ROWS: usize = 512;
const MIN_DOMAIN_ROWS: usize = 8;

#[derive(Default)]
pub(in crate::fleet) struct Recorder {
    cores: Mutex<Vec<Arc<Core>>>,
    window: Mutex<Window>,
}

struct Window {
    /// The tallies by domain of the step under way, which began at `began`.
    current: HashMap<String, Tally>,
    began: Instant,
    /// Newest first.
    finished: VecDeque<HashMap<String, Tally>>,
}

impl Default for Window {
    fn default() -> Window {
        Window { current: HashMap::new(), began: Instant::now(), finished: VecDeque::new() }
    }
}

impl Recorder {
    pub fn observer(&self) -> Box<dyn Observer> {
        self.sampler(rand::make_rng())
    }

    pub(super) fn sampler(&self, random: SmallRng) -> Box<dyn Observer> {
        let core = Arc::<Core>::default();
        self.cores.lock().push(core.clone());
        Box::new(Sampler { core, random: RefCell::new(random) })
    }

    /// Call it once a second.
    pub fn tick(&self, now: Instant) {
        let mut window = self.window.lock();
        self.collect(&mut window);
        self.cores.lock().iter().for_each(|core| core.adapt());
        // A step ends at the tick nearest to its end, so that jitter does not make one of three seconds.
        while now + STEP / 4 >= window.began + STEP {
            window.finish_step();
        }
    }

    /// A domain's first `MAX_ROWS` rules and first `rows` buckets of each ranking.
    pub fn activity(&self, domain: &str, rows: usize) -> Activity {
        let mut window = self.window.lock();
        self.collect(&mut window);

        let mut activity = Activity::default();
        let mut rules = HashMap::<&str, Counts>::new();
        let mut buckets = HashMap::<_, (&BucketActivity, Counts)>::new();
        for step in window.finished.iter().chain([&window.current]) {
            let Some(tally) = step.get(domain) else { continue };
            for (id, &counts) in &tally.rules {
                *rules.entry(id.as_str()).or_default() += counts;
            }
            for (key, bucket) in &tally.buckets {
                buckets.entry(key).or_insert((bucket, Counts::default())).1 += bucket.counts;
            }
        }

        let rules: Vec<_> = rules.into_iter().collect();
        for (&(id, counts), _) in rules.iter().zip(leaders(&rules, MAX_ROWS)).filter(|(_, kept)| *kept) {
            activity.rules.insert(id.into(), RuleActivity { counts, steps: window.steps(domain, id) });
        }
        let sums: Vec<_> = buckets.values().map(|(bucket, counts)| (bucket.rule.as_str(), *counts)).collect();
        for ((key, (bucket, counts)), _) in buckets.iter().zip(leaders(&sums, rows)).filter(|(_, kept)| *kept) {
            activity.buckets.insert(key.to_string(), BucketActivity { counts: *counts, ..(*bucket).clone() });
        }
        activity
    }

    fn collect(&self, window: &mut Window) {
        for core in self.cores.lock().iter() {
            for (domain, tally) in core.take() {
                window.current.entry(domain).or_default().absorb(tally);
            }
        }
    }
}

impl Window {
    fn steps(&self, domain: &str, rule: &str) -> [[u64; 3]; STEPS] {
        std::array::from_fn(|position| {
            let counts = self.finished.get(STEPS - 1 - position).and_then(|step| step.get(domain)?.rules.get(rule));
            counts.map_or([0; 3], |counts| [counts.requests, counts.refused, counts.shadow_refused])
        })
    }

    fn finish_step(&mut self) {
        let mut step = std::mem::take(&mut self.current);
        let rows = (STEP_ROWS / step.len().max(1)).max(MIN_DOMAIN_ROWS);
        step.values_mut().for_each(|tally| tally.trim(rows));
        self.finished.truncate(STEPS - 1);
        self.finished.push_front(step);
        self.began += STEP;
    }
}
