//! Regexes that match a whole value.
//!
//! Compiling one takes tens of microseconds and kilobytes, and large files hold many that differ only in their literal
//! ends. So those ends go into an index, and each distinct middle is compiled once.

use std::collections::HashMap;
use std::sync::Arc;

use regex::{RegexBuilder, RegexSet};

use super::affix::Affixes;
use super::{Found, NodeId};

/// How many middles are tried in one pass over a value.
const SET_SIZE: usize = 128;

/// What one load has compiled so far.
#[derive(Default)]
pub struct RegexCache {
    sets: HashMap<Vec<String>, Arc<RegexSet>>,
}

#[derive(Default)]
pub(super) struct Regexes {
    groups: Affixes<Group>,
    /// Only until `compile`.
    holders: HashMap<String, NodeId>,
}

#[derive(Default)]
struct Group {
    /// Only until `compile`.
    middles: Vec<String>,
    nodes: Vec<NodeId>,
    /// Their patterns, in order, belong to `nodes`.
    sets: Vec<Arc<RegexSet>>,
}

impl Regexes {
    /// Gives the node that holds the pattern.
    pub fn add(&mut self, pattern: &str, node: NodeId) -> NodeId {
        let (prefix, middle, suffix) = split(pattern);
        let group = self.groups.group(&prefix, &suffix);
        group.middles.push(middle.into());
        group.nodes.push(node);
        *self.holders.entry(pattern.into()).or_insert(node)
    }

    pub fn compile(&mut self, cache: &mut RegexCache) -> Vec<(NodeId, String)> {
        self.holders = HashMap::new();
        let mut faults = Vec::new();
        for group in self.groups.groups_mut() {
            let middles = std::mem::take(&mut group.middles);
            for (middles, nodes) in middles.chunks(SET_SIZE).zip(group.nodes.chunks(SET_SIZE)) {
                cache.compile(middles, nodes, &mut group.sets, &mut faults);
            }
        }
        faults
    }

    /// In file order. Bytes that are not UTF-8 are read as U+FFFD, which `.` and `[^/]` match.
    pub fn find(&self, value: &[u8]) -> Found {
        let mut found = Found::new();
        self.groups.find(value, |group, middle| {
            let middle = String::from_utf8_lossy(middle);
            let mut first = 0;
            for set in &group.sets {
                match set.len() {
                    _ if !set.is_match(&middle) => {}
                    1 => found.push(group.nodes[first]),
                    _ => found.extend(set.matches(&middle).iter().map(|position| group.nodes[first + position])),
                }
                first += set.len();
            }
        });
        found.sort_unstable();
        found
    }
}

impl RegexCache {
    fn compile(
        &mut self,
        middles: &[String],
        nodes: &[NodeId],
        sets: &mut Vec<Arc<RegexSet>>,
        faults: &mut Vec<(NodeId, String)>,
    ) {
        match self.set_of(middles) {
            Ok(set) => sets.push(set),
            // A regex error draws the pattern, and names the fault in its last line.
            Err(error) if nodes.len() == 1 => {
                let error = error.to_string();
                faults.push((nodes[0], error.lines().last().unwrap_or_default().trim_start_matches("error: ").into()));
            }
            // One is faulty, or together they are too large.
            Err(_) => {
                let half = nodes.len() / 2;
                self.compile(&middles[..half], &nodes[..half], sets, faults);
                self.compile(&middles[half..], &nodes[half..], sets, faults);
            }
        }
    }

    fn set_of(&mut self, middles: &[String]) -> Result<Arc<RegexSet>, regex::Error> {
        if let Some(set) = self.sets.get(middles) {
            return Ok(set.clone());
        }
        // Parsed bare too: `a)|(b` would pass once wrapped, and an error should be about what the user wrote.
        for middle in middles.iter().filter(|middle| middles.len() == 1 || middle.contains(')')) {
            // With no room, compiling stops right after parsing.
            if let Err(error @ regex::Error::Syntax(_)) = RegexBuilder::new(middle).size_limit(0).build() {
                return Err(error);
            }
        }
        let set = Arc::new(RegexSet::new(middles.iter().map(|middle| format!(r"\A(?:{middle})\z")))?);
        self.sets.insert(middles.to_vec(), set.clone());
        Ok(set)
    }
}

pub(super) fn may_match(pattern: &str, value: &str) -> bool {
    let (prefix, _, suffix) = split(pattern);
    value.starts_with(&prefix) && value.ends_with(&suffix)
}

/// The literal start, the rest, and the literal end. With any syntax that could tie them together, all is the rest.
fn split(pattern: &str) -> (String, &str, String) {
    let unanchored = pattern.strip_prefix('^').unwrap_or(pattern);
    let unanchored = unanchored.strip_suffix('$').filter(|rest| !rest.ends_with('\\')).unwrap_or(unanchored);
    let Some(tokens) = tokens(unanchored) else { return (String::new(), pattern, String::new()) };
    let start = tokens.iter().position(|token| token.literal.is_none()).unwrap_or(tokens.len());
    let end = tokens.iter().rposition(|token| token.literal.is_none()).map_or(start, |last| last + 1);
    let text = |tokens: &[Token]| tokens.iter().filter_map(|token| token.literal).collect();
    let offset = |position: usize| tokens.get(position).map_or(unanchored.len(), |token| token.offset);
    (text(&tokens[..start]), &unanchored[offset(start)..offset(end)], text(&tokens[end..]))
}

struct Token {
    offset: usize,
    /// The character that it matches exactly once, if that is all it does.
    literal: Option<char>,
}

/// `None` for flags, assertions, alternatives at the top, and every form that is not plainly safe to cut around.
fn tokens(pattern: &str) -> Option<Vec<Token>> {
    let mut tokens: Vec<Token> = Vec::new();
    let mut depth = 0_usize;
    let mut characters = pattern.char_indices();
    while let Some((offset, character)) = characters.next() {
        let rest = characters.as_str();
        let mut literal = None;
        match character {
            '\\' => match characters.next()?.1 {
                'd' | 'D' | 's' | 'S' | 'w' | 'W' => {}
                escaped if escaped.is_ascii_punctuation() && !matches!(escaped, '<' | '>') => literal = Some(escaped),
                _ => return None,
            },
            '[' if rest.starts_with(']') || rest.starts_with("^]") => return None,
            '[' => loop {
                match characters.next()?.1 {
                    ']' => break,
                    '[' => return None,
                    '\\' => _ = characters.next(),
                    _ => {}
                }
            },
            '(' if rest.starts_with('?') && !rest.starts_with("?:") => return None,
            '(' => depth += 1,
            ')' => depth = depth.checked_sub(1)?,
            '|' if depth == 0 => return None,
            '^' | '$' => return None,
            '*' | '+' | '?' | '{' => {
                tokens.last_mut()?.literal = None;
                if character == '{' {
                    characters.find(|&(_, character)| character == '}')?;
                }
            }
            '.' | '|' | char::REPLACEMENT_CHARACTER => {}
            _ => literal = Some(character),
        }
        tokens.push(Token { offset, literal: literal.filter(|_| depth == 0) });
    }
    Some(tokens)
}
