//! Decides a request atomically: checks every charge, and then applies those that the verdict allows.

use super::{Bucket, Charge, Reading, Role, Taking};

/// Combines the results of a request's charges into its verdict.
#[derive(Clone, Copy, Debug, Default)]
pub struct Admission {
    vetoed: bool,
    shadow_refused: bool,
    quota_spent: bool,
    quota_left: bool,
}

impl Admission {
    pub fn count(&mut self, role: Role, had_room: bool) {
        match role {
            Role::Veto => self.vetoed |= !had_room,
            Role::Shadow => self.shadow_refused |= !had_room,
            Role::Quota if had_room => self.quota_left = true,
            Role::Quota => self.quota_spent = true,
            Role::Advisory => {}
        }
    }

    /// Whether the request is refused whatever the charges not yet counted say.
    pub fn vetoed(&self) -> bool {
        self.vetoed
    }

    /// Whether a charge of this role goes uncharged, whatever the charges not yet counted say.
    pub fn stops(&self, role: Role) -> bool {
        self.vetoed || (role == Role::Shadow && self.shadow_refused)
    }

    pub fn has_quota_left(&self) -> bool {
        self.quota_left
    }

    pub fn admitted(&self) -> bool {
        !self.vetoed && (self.quota_left || !self.quota_spent)
    }

    /// Whether a charge's tokens are to be taken.
    pub fn takes(&self, charge: &Charge, had_room: bool) -> bool {
        charge.taking == Taking::Always || (had_room && self.admitted() && !self.stops(charge.role))
    }
}

/// Decides `charges`, each against `buckets[bucket_of[i]]`. Returns their readings, and whether they were admitted.
pub fn apply(charges: &[Charge], bucket_of: &[usize], buckets: &mut [Bucket]) -> (Vec<Reading>, bool) {
    let mut admission = Admission::default();
    let check = |(charge, &index): (&Charge, &usize)| {
        let had_room = charge.always_has_room() || buckets[index].used <= charge.most_used();
        admission.count(charge.role, had_room);
        Reading { had_room, ..Reading::default() }
    };
    let mut readings: Vec<Reading> = charges.iter().zip(bucket_of).map(check).collect();
    for ((charge, &index), reading) in charges.iter().zip(bucket_of).zip(&mut readings) {
        let bucket = &mut buckets[index];
        if admission.takes(charge, reading.had_room) {
            reading.taken = bucket.take(charge);
        }
        reading.used = bucket.used;
        reading.wait_basis = bucket.wait_basis(charge);
    }
    (readings, admission.admitted())
}
