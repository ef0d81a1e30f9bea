//! Matches whole values against regexes.
//!
//! Compiling one takes tens of microseconds and kilobytes, and large files hold many that differ only in their literal
//! ends. So those ends go into an index, and each distinct middle is compiled once.

use std::collections::HashMap;
use std::sync::Arc;

use regex::{RegexBuilder, RegexSet};
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{AssertionKind, Ast};

use super::affix::Affixes;
use super::{Found, NodeId};

/// How many middles are tried in one pass over a value.
const SET_SIZE: usize = 128;

/// The regex sets that one load has compiled so far, so that equal ones are shared.
#[derive(Default)]
pub struct RegexCache {
    sets: HashMap<Vec<String>, Arc<RegexSet>>,
}

/// The regexes of sibling nodes.
#[derive(Default)]
pub(super) struct Regexes {
    groups: Affixes<RegexGroup>,
    /// The node of each pattern, to find duplicates. `compile` empties it.
    holders: HashMap<String, NodeId>,
}

/// The regexes that have the same literal prefix and suffix.
#[derive(Default)]
struct RegexGroup {
    /// The patterns without their prefix and suffix. `compile` empties it.
    middles: Vec<String>,
    nodes: Vec<NodeId>,
    /// Their patterns, in order, belong to `nodes`.
    sets: Vec<Arc<RegexSet>>,
}

impl Regexes {
    /// Returns the node that has the pattern, which is an earlier one if it is a duplicate.
    pub fn add(&mut self, pattern: &str, node: NodeId) -> NodeId {
        let (prefix, middle, suffix) = split(pattern);
        let group = self.groups.group(&prefix, &suffix);
        group.middles.push(middle.into());
        group.nodes.push(node);
        *self.holders.entry(pattern.into()).or_insert(node)
    }

    pub fn compile(&mut self, cache: &mut RegexCache) -> Vec<(NodeId, String)> {
        self.holders = HashMap::new();
        let mut errors = Vec::new();
        for group in self.groups.groups_mut() {
            let middles = std::mem::take(&mut group.middles);
            for (middles, nodes) in middles.chunks(SET_SIZE).zip(group.nodes.chunks(SET_SIZE)) {
                cache.compile(middles, nodes, &mut group.sets, &mut errors);
            }
        }
        errors
    }

    /// The matching nodes, in file order. Bytes that are not UTF-8 are read as U+FFFD, which `.` and `[^/]` match.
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
        errors: &mut Vec<(NodeId, String)>,
    ) {
        match self.set_of(middles) {
            Ok(set) => sets.push(set),
            // A regex error draws the pattern, and names the problem in its last line.
            Err(error) if nodes.len() == 1 => {
                let error = error.to_string();
                errors.push((nodes[0], error.lines().last().unwrap_or_default().trim_start_matches("error: ").into()));
            }
            // One is invalid, or together they are too large.
            Err(_) => {
                let half = nodes.len() / 2;
                self.compile(&middles[..half], &nodes[..half], sets, errors);
                self.compile(&middles[half..], &nodes[half..], sets, errors);
            }
        }
    }

    fn set_of(&mut self, middles: &[String]) -> Result<Arc<RegexSet>, regex::Error> {
        if let Some(set) = self.sets.get(middles) {
            return Ok(set.clone());
        }
        // Each is also parsed unwrapped: `a)|(b` would pass once wrapped, and an error should be about what the user wrote.
        for middle in middles.iter().filter(|middle| middles.len() == 1 || middle.contains(')')) {
            // With a size limit of 0, compiling stops right after parsing.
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

/// Splits a pattern into its literal prefix, the rest, and its literal suffix. If it is invalid, or if flags or
/// assertions could make the parts depend on each other, the whole pattern is the rest.
fn split(pattern: &str) -> (String, &str, String) {
    let whole = (String::new(), pattern, String::new());
    let Ok(ast) = Parser::new().parse(pattern) else { return whole };
    let mut items = if let Ast::Concat(concat) = &ast { &concat.asts[..] } else { std::slice::from_ref(&ast) };
    let is_anchor = |ast: &Ast, kind| matches!(ast, Ast::Assertion(assertion) if assertion.kind == kind);
    if items.first().is_some_and(|first| is_anchor(first, AssertionKind::StartLine)) {
        items = &items[1..];
    }
    if items.last().is_some_and(|last| is_anchor(last, AssertionKind::EndLine)) {
        items = &items[..items.len() - 1];
    }
    if items.iter().any(has_flags_or_assertions) {
        return whole;
    }
    // U+FFFD also matches invalid UTF-8, so it cannot be compared as bytes.
    let literal = |ast: &Ast| match ast {
        Ast::Literal(literal) if literal.c != char::REPLACEMENT_CHARACTER => Some(literal.c),
        _ => None,
    };
    let text = |items: &[Ast]| items.iter().map_while(literal).collect();
    let is_middle = |ast: &Ast| literal(ast).is_none();
    match items.iter().position(is_middle).zip(items.iter().rposition(is_middle)) {
        Some((first, last)) => {
            let middle = items[first].span().start.offset..items[last].span().end.offset;
            (text(items), &pattern[middle], text(&items[last + 1..]))
        }
        None => (text(items), "", String::new()),
    }
}

fn has_flags_or_assertions(ast: &Ast) -> bool {
    match ast {
        Ast::Flags(_) | Ast::Assertion(_) => true,
        Ast::Repetition(repetition) => has_flags_or_assertions(&repetition.ast),
        Ast::Group(group) => has_flags_or_assertions(&group.ast),
        Ast::Alternation(alternation) => alternation.asts.iter().any(has_flags_or_assertions),
        Ast::Concat(concat) => concat.asts.iter().any(has_flags_or_assertions),
        _ => false,
    }
}
