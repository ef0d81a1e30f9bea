//! Any text gives rules that can be matched, or a message.
#![no_main]

use bytes::BytesMut;
use tidegate::rules::{Entry, RuleSet};

const ENTRIES: [Entry<'static>; 3] = [
    Entry { key: b"tenant", value: b"acme" },
    Entry { key: b"route", value: b"/{\xff}" },
    Entry { key: b"remote_address", value: b"::ffff:10.0.0.1" },
];

// libFuzzer's panic hook would abort on a parser panic that the loader catches. An uncaught one still aborts.
libfuzzer_sys::fuzz_target!(init: drop(std::panic::take_hook()), |text: &str| {
    let rules = match RuleSet::parse(text) {
        Ok(rules) => rules,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    rules.dump();
    for domain in rules.domains() {
        for entries in [&ENTRIES[..], &ENTRIES[..1], &ENTRIES[..2], &ENTRIES[2..]] {
            let matches = domain.lookup(entries, None);
            let key = |rule: &&tidegate::rules::Rule| rule.key(entries, false, &mut BytesMut::new());
            let keys: Vec<_> = matches.enforced.iter().map(key).collect();
            assert!(keys.iter().enumerate().all(|(index, key)| !keys[..index].contains(key)), "two limits share a key");
        }
    }
});
