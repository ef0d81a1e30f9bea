//! A hundred replicas lease one bucket, with the real ledger and store on a simulated clock and network.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Exp, Zipf};

use super::ledger::{Ledger, Shortage, Step};
use super::table::Heat;
use super::{LeaseTier, SECOND};
use crate::bucket::{Algorithm, Charge, Decision, Key, Limit, Period, Taking};
use crate::limiter::standing::Standing;
use crate::store::memory::MemoryStore;

const REPLICAS: usize = 100;
const RATE: i64 = 5000;
const BURST: i64 = 10_000;
const SECONDS: i64 = 24;

/// Each names the replica and its lease's number, so that what a crashed process sent is not answered to the next.
enum Event {
    Wake,
    AtStore(Charge),
    Renewed(i64, Standing),
}

#[derive(Default)]
struct Replica {
    lease: Option<Ledger>,
    number: u64,
    heat: Heat,
    renewing: bool,
    waiting: usize,
    wake_at: i64,
}

struct World {
    random: StdRng,
    store: MemoryStore,
    replicas: Vec<Replica>,
    events: BTreeMap<(i64, u64), (usize, u64, Event)>,
    sent: u64,
    admitted: i64,
    operations: i64,
}

fn charge(tokens: i64) -> Charge {
    let limit = Limit::new(Algorithm::TokenBucket, RATE as u64, Period::Micros(SECOND as u64), Some(BURST as u64));
    Charge::new(Key::from("{hot}"), limit, tokens)
}

fn decide(store: &MemoryStore, charge: Charge, now: i64) -> Standing {
    let decision = Decision { charges: vec![charge], record: None };
    Standing::all(&decision.charges, &store.decide(&decision, || now)).remove(0)
}

impl World {
    fn at(&mut self, time: i64, replica: usize, event: Event) {
        self.sent += 1;
        self.events.insert((time, self.sent), (replica, self.replicas[replica].number, event));
    }

    /// Mostly under a millisecond each way, and one message in a hundred up to 200 ms.
    fn send(&mut self, now: i64, replica: usize, event: Event) {
        let longest = if self.random.random_bool(0.01) { 200_000 } else { 1000 };
        let delay = self.random.random_range(100..longest);
        self.at(now + delay, replica, event);
    }

    fn request(&mut self, index: usize, now: i64) {
        let replica = &mut self.replicas[index];
        if replica.lease.is_none()
            && let Some(rate) = replica.heat.count(1, now)
        {
            let (tier, seed) = (LeaseTier::Replica, self.random.random());
            replica.lease = Some(Ledger::new(tier, charge(1).limit, REPLICAS as u32, rate, now, seed));
        }
        replica.lease.iter_mut().for_each(|lease| lease.note_demand(1, 1, now));
        self.spend(index, now, true);
        if self.replicas[index].lease.as_ref().is_some_and(|lease| lease.wants_renewal(now)) {
            self.keep(index, now);
        }
    }

    fn spend(&mut self, index: usize, now: i64, may_wait: bool) {
        let replica = &mut self.replicas[index];
        match replica.lease.as_mut().map(|lease| lease.spend(1, 1, now)) {
            Some(Ok(())) => self.admitted += 1,
            Some(Err(Shortage::Empty(_))) => {}
            Some(Err(Shortage::Renewing)) if may_wait => replica.waiting += 1,
            _ => self.send(now, index, Event::AtStore(charge(1))),
        }
    }

    /// What the keeper does.
    fn keep(&mut self, index: usize, now: i64) {
        let replica = &mut self.replicas[index];
        let Some(lease) = replica.lease.as_mut().filter(|_| !replica.renewing) else { return };
        match lease.next_step(REPLICAS as u32, now) {
            Step::SleepUntil(time) if time == replica.wake_at => {}
            Step::SleepUntil(time) => {
                assert!(time > now, "a keeper must not spin");
                replica.wake_at = time;
                self.at(time, index, Event::Wake);
            }
            Step::Renew { tokens, .. } => {
                replica.renewing = true;
                self.send(now, index, Event::AtStore(Charge { need: 1, taking: Taking::UpTo, ..charge(tokens) }));
            }
            Step::Return(_) => unreachable!("only a region's lease shrinks"),
            Step::Close { unspent, .. } => {
                replica.lease = None;
                self.send(now, index, Event::AtStore(charge(0).refund(unspent)));
                self.serve_waiting(index, now);
            }
        }
    }

    fn serve_waiting(&mut self, index: usize, now: i64) {
        for _ in 0..std::mem::take(&mut self.replicas[index].waiting) {
            self.spend(index, now, false);
        }
    }

    fn run_until(&mut self, end: i64) {
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((now, _), (index, number, event)) = entry.remove_entry();
            let alive = self.replicas[index].number == number;
            match event {
                Event::AtStore(charge) => {
                    let standing = decide(&self.store, charge.clone(), now);
                    self.operations += 1;
                    match charge.taking {
                        Taking::IfAdmitted => self.admitted += standing.taken,
                        Taking::UpTo if alive => self.send(now, index, Event::Renewed(charge.take, standing)),
                        _ => {}
                    }
                }
                Event::Renewed(asked, standing) if alive => {
                    self.replicas[index].lease.as_mut().unwrap().renewed(asked, Some(&standing), now);
                    self.replicas[index].renewing = false;
                    self.serve_waiting(index, now);
                    self.keep(index, now);
                }
                _ => self.keep(index, now),
            }
        }
    }

    fn outstanding(&self) -> i64 {
        self.replicas.iter().filter_map(|replica| replica.lease.as_ref()).map(Ledger::balance).sum()
    }
}

/// `loads` are multiples of the rate, one for each four seconds. Returns the share of an exact bucket's admissions.
fn simulate(seed: u64, loads: &[f64], crashes_a_second: f64) -> f64 {
    let mut world = World {
        random: StdRng::seed_from_u64(seed),
        store: MemoryStore::new(16),
        replicas: (0..REPLICAS).map(|_| Replica::default()).collect(),
        events: BTreeMap::new(),
        sent: 0,
        admitted: 0,
        operations: 0,
    };
    let (exact, skew) = (MemoryStore::new(16), Zipf::new(REPLICAS as f64, 1.1).unwrap());
    let (mut now, mut requests, mut exactly_admitted) = (0, 0, 0);
    while now < SECONDS * SECOND {
        let phase = (now / (4 * SECOND)) as usize;
        let arrivals = loads[phase % loads.len()] * RATE as f64;
        now += (Exp::new(arrivals).unwrap().sample(&mut world.random) * SECOND as f64) as i64;
        world.run_until(now);
        let replica = (skew.sample(&mut world.random) as usize + 37 * phase) % REPLICAS;
        if world.random.random_bool(crashes_a_second / arrivals) {
            world.replicas[replica] = Replica { number: world.replicas[replica].number + 1, ..Replica::default() };
        }
        world.request(replica, now);
        requests += 1;
        exactly_admitted += decide(&exact, charge(1), now).taken;
        assert!(world.admitted <= BURST + RATE * now / SECOND, "seed {seed}: {} admitted at {now}", world.admitted);
        assert!(requests % 100 != 0 || world.outstanding() <= BURST / 2);
    }
    assert!(world.operations < requests / 3, "leases must carry the load: {} of {requests}", world.operations);
    let share = world.admitted as f64 / exactly_admitted as f64;
    println!(
        "seed {seed}, loads {loads:?}: {:.2}% of exact, {} operations for {requests}",
        share * 100.0,
        world.operations
    );
    share
}

#[test]
fn leases_admit_nearly_what_an_exact_bucket_would_and_never_more_than_the_bound() {
    for (seed, loads) in [(1, &[2.0][..]), (2, &[1.0]), (3, &[0.5, 3.0, 0.9, 1.2])] {
        let share = simulate(seed, loads, 0.0);
        assert!(share >= 0.97, "seed {seed}: {share}");
    }
}

#[test]
fn crashes_lose_tokens_and_never_create_them() {
    let share = simulate(4, &[2.0, 0.7], 5.0);
    assert!((0.8..=1.01).contains(&share), "{share}");
}
