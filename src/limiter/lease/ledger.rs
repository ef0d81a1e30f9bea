//! One holder's lease on one bucket: how much to hold, when to renew, and what to say when it runs dry.
//!
//! It does no I/O and reads no clock. Times are microseconds on any steady clock.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::meter::Meter;
use super::{LeaseStats, LeaseTier, SECOND};
use crate::bucket::Limit;
use crate::limiter::standing::{Level, Standing};

/// An empty bucket is left to refill for up to this long, so that the next renewal is worth its trip.
const REFILL_PAUSE: i64 = SECOND;
/// However long its wait, an empty bucket is asked this often, so that a refund or a reset is noticed.
const RECHECK: i64 = SECOND;
const RETRY_AFTER_FAILURE: i64 = SECOND / 5;
/// A replica's lease that serves fewer calls a second is closed, and its bucket is exact again.
const COLD_CALLS: f64 = 8.0;

impl LeaseTier {
    /// A lease is sized to last this long.
    fn horizon(self) -> i64 {
        match self {
            Self::Replica => SECOND,
            Self::Region => 2 * SECOND,
        }
    }

    /// Tokens go back this long after the last renewal.
    pub(super) fn lifetime(self) -> i64 {
        match self {
            Self::Replica => 2 * SECOND,
            Self::Region => 10 * SECOND,
        }
    }

    /// The most that one holder keeps: together, replicas hold at most half of the burst, and regions all of it.
    pub(super) fn most(self, limit: &Limit, holders: u32) -> i64 {
        let shares = if self == Self::Replica { 2 * holders } else { holders };
        (limit.capacity() / u64::from(shares)) as i64
    }
}

/// What a lease says to a charge that it has no tokens for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// The bucket is empty, and tokens are due after this many microseconds.
    Empty(i64),
    /// A renewal is due or under way, and is worth waiting for.
    Renewing,
    /// The last renewal failed.
    Unreachable,
    /// The lease is closed, or can never hold that many.
    NotLeased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Charge `owed` in any case, then take up to `tokens`.
    Renew {
        tokens: i64,
        owed: i64,
    },
    /// Give this many back, and go on.
    Return(i64),
    SleepUntil(i64),
    /// Give `unspent` back and charge `owed`. The ledger is closed.
    Close {
        unspent: i64,
        owed: i64,
    },
}

pub struct Ledger {
    tier: LeaseTier,
    limit: Limit,
    holders: u32,
    balance: i64,
    /// Tokens that a policy admitted while a renewal was on its way.
    owed: i64,
    /// Tokens that came back from a refused request, and so are counted as spent already.
    counted: i64,
    /// Renewal starts when the balance falls below this.
    low_water: i64,
    /// The size of the latest charge.
    need: i64,
    /// The largest charge that found too few tokens, and that no renewal has covered yet.
    unmet: i64,
    demand: Meter,
    last_claim: i64,
    expires: i64,
    ask_after: i64,
    /// If the last renewal emptied the bucket: when it has its next token, and when this holder's pause is over.
    drained: Option<(i64, i64)>,
    /// The bucket as the last renewal left it, and when.
    source: Option<(Level, i64)>,
    /// Whether a distant bucket was then too low to go on filling every holder's lease.
    scarce: bool,
    round_trip: i64,
    renewing_since: Option<i64>,
    failed: bool,
    closed: bool,
    random: SmallRng,
    pub stats: LeaseStats,
}

impl Ledger {
    /// `rate` is the demand seen so far, in tokens a second.
    pub fn new(tier: LeaseTier, limit: Limit, holders: u32, rate: f64, now: i64, seed: u64) -> Ledger {
        Ledger {
            tier,
            limit,
            holders,
            balance: 0,
            owed: 0,
            counted: 0,
            low_water: 1,
            need: 1,
            unmet: 0,
            demand: Meter::new(rate, now),
            last_claim: now,
            expires: now + tier.lifetime(),
            ask_after: now,
            drained: None,
            source: None,
            scarce: false,
            round_trip: 0,
            renewing_since: None,
            failed: false,
            closed: false,
            random: SmallRng::seed_from_u64(seed),
            stats: LeaseStats::default(),
        }
    }

    /// Counts a charge as demand, whether or not it will be met.
    pub fn note_demand(&mut self, need: i64, take: i64, now: i64) {
        if self.can_hold(need) {
            self.demand.add(need.max(take), now);
            (self.need, self.last_claim) = (need.max(1), now);
        }
    }

    /// Spends `take` tokens if `need` are in hand.
    pub fn spend(&mut self, need: i64, take: i64, now: i64) -> Result<(), Shortage> {
        if self.balance < need || self.has_ended(now) {
            return Err(self.shortage(need, now));
        }
        self.spent(take, self.balance - take);
        Ok(())
    }

    /// Books tokens spent from a store that now holds `in_store`. Other holders may have spent some of ours there.
    pub fn spent(&mut self, taken: i64, in_store: i64) {
        self.balance = (self.balance - taken).min(in_store).max(0);
        let counted = taken.min(self.counted);
        self.counted -= counted;
        self.stats.spent += (taken - counted) as u64;
    }

    /// Makes `tokens` that lie in the store beyond what all holders may keep ours, so that they are spent or returned.
    pub fn adopt(&mut self, tokens: i64) {
        self.balance = self.balance.max(tokens);
    }

    /// Takes back tokens that were spent on a request which was then refused.
    pub fn unspend(&mut self, tokens: i64) {
        self.balance += tokens;
        self.counted += tokens;
    }

    #[cfg(test)]
    pub fn balance(&self) -> i64 {
        self.balance
    }

    pub fn owe(&mut self, tokens: i64) {
        self.owed = (self.owed + tokens).max(0);
    }

    /// Notes that `need` tokens were not there, and says why.
    pub fn shortage(&mut self, need: i64, now: i64) -> Shortage {
        if self.has_ended(now) || !self.can_hold(need) {
            return Shortage::NotLeased;
        }
        self.unmet = self.unmet.max(need);
        let wait = self.due(need).map_or(0, |due| (due - now).max(0));
        if self.failed {
            Shortage::Unreachable
        } else if wait > 0 || self.scarce {
            // A distant bucket cannot be waited for, so while it is low, running dry means being over the limit.
            Shortage::Empty(wait.saturating_add(if self.tier == LeaseTier::Region { 2 * self.round_trip } else { 0 }))
        } else {
            Shortage::Renewing
        }
    }

    /// Whether [`Ledger::next_step`] would start a renewal.
    pub fn wants_renewal(&self, now: i64) -> bool {
        self.renewing_since.is_none() && now >= self.ask_after && self.is_low()
    }

    /// The bucket's level as clients should see it: what it had at the last renewal, and what is in hand.
    pub fn level(&self, now: i64) -> Level {
        let (level, seen) = self.source.unwrap_or_default();
        let left = (level.left + self.balance as u64).min(self.limit.capacity());
        let until_full = level.until_full.saturating_sub(std::time::Duration::from_micros((now - seen).max(0) as u64));
        Level { used: self.limit.capacity() - left, left, until_full }
    }

    pub fn next_step(&mut self, holders: u32, now: i64) -> Step {
        self.holders = holders;
        let rate = self.demand.rate(now);
        let in_demand = match self.tier {
            LeaseTier::Replica => rate >= COLD_CALLS * self.need as f64 && self.can_hold(self.need),
            LeaseTier::Region => now < self.last_claim + self.tier.lifetime(),
        };
        let forecast = (rate * self.tier.horizon() as f64 / SECOND as f64) as i64;
        let size = forecast.max(2 * self.need).min(self.tier.most(&self.limit, holders)).max(self.need).max(self.unmet);
        if now >= self.expires && in_demand && self.tier == LeaseTier::Region {
            // Closing would make the next call of a slow but steady tenant wait for the global Redis.
            let excess = (self.balance - size).max(0);
            (self.expires, self.balance) = (self.last_claim + self.tier.lifetime(), self.balance - excess);
            return Step::Return(excess);
        }
        let due = self.due(1).filter(|&due| now < due && self.tier == LeaseTier::Region);
        if let Some(due) = due.filter(|_| !in_demand && self.balance == 0 && self.owed == 0) {
            // Were it forgotten that the bucket is empty, each call of a slow tenant would be left to the policy.
            return Step::SleepUntil(due);
        }
        let wanted = self.wants_renewal(now);
        if now >= self.expires || (wanted && !in_demand) {
            return self.close();
        }
        if !wanted {
            return Step::SleepUntil(if now < self.ask_after {
                self.ask_after.min(self.expires)
            } else {
                self.expires
            });
        }
        self.low_water = (size + 1) / 2;
        if !self.is_low() {
            return Step::SleepUntil(self.expires);
        }
        self.renewing_since = Some(now);
        Step::Renew { tokens: size - self.balance, owed: std::mem::take(&mut self.owed) }
    }

    /// Books the answer to a [`Step::Renew`] of `asked` tokens; `None` if it failed.
    pub fn renewed(&mut self, asked: i64, answer: Option<&Standing>, now: i64) {
        let started = self.renewing_since.take().unwrap_or(now);
        self.failed = answer.is_none();
        if answer.is_some() || self.balance == 0 {
            self.expires = now + self.tier.lifetime();
        }
        let Some(answer) = answer else {
            // What a policy admits during an outage is not charged afterwards, or healing would bring refusals.
            (self.owed, self.drained, self.ask_after) = (0, None, now + RETRY_AFTER_FAILURE);
            return;
        };
        let plenty = (2 * asked as u64 * u64::from(self.holders)).min(self.limit.capacity().div_ceil(2));
        self.scarce = self.tier == LeaseTier::Region && answer.level.is_some_and(|level| level.left < plenty);
        self.balance += answer.taken;
        self.stats.leased += answer.taken as u64;
        (self.source, self.round_trip) = (answer.level.map(|level| (level, now)), now - started);
        let next_token = now + answer.wait.map_or(RECHECK, |wait| wait.as_micros() as i64);
        self.drained = (answer.taken < asked).then(|| (next_token, now + self.pause()));
        self.ask_after = self.due(1).map_or(now, |due| due.min(now + RECHECK));
        if self.balance >= self.unmet || self.drained.is_some() {
            self.unmet = 0;
        }
    }

    pub fn close(&mut self) -> Step {
        self.closed = true;
        Step::Close { unspent: std::mem::take(&mut self.balance), owed: std::mem::take(&mut self.owed) }
    }

    fn is_low(&self) -> bool {
        self.balance < self.low_water.max(self.need).max(self.unmet)
    }

    /// When an emptied bucket can have made up `need` with what is in hand.
    fn due(&self, need: i64) -> Option<i64> {
        let (next_token, pause_over) = self.drained?;
        Some(next_token.saturating_add(self.refill_time(need - self.balance - 1).ceil() as i64).max(pause_over))
    }

    fn refill_time(&self, tokens: i64) -> f64 {
        tokens.max(0) as f64 * self.limit.period().micros() as f64 / self.limit.count().max(1) as f64
    }

    /// A region's lease ends only when its keeper says so, since it may go on past its expiry.
    fn has_ended(&self, now: i64) -> bool {
        self.closed || (self.tier == LeaseTier::Replica && now >= self.expires)
    }

    /// A region has no other way to its budget, so it leases even what exceeds its share.
    fn can_hold(&self, need: i64) -> bool {
        match self.tier {
            LeaseTier::Replica => need <= self.tier.most(&self.limit, self.holders),
            LeaseTier::Region => need <= self.limit.capacity() as i64,
        }
    }

    /// Short enough that the bucket never overflows meanwhile, and random, so that no holder always comes just after
    /// another.
    fn pause(&mut self) -> i64 {
        let refill = self.refill_time(self.limit.capacity() as i64);
        ((refill / 4.0).min(REFILL_PAUSE as f64) * self.random.random_range(0.5..1.0)) as i64
    }
}
