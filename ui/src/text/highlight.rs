//! Syntax highlighting, by the theme's roles.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use syntect::easy::ScopeRangeIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};

use crate::theme::Role;

/// Grammars take too long over minified code.
const LONGEST_LINE: usize = 500;
const LONGEST_BLOCK: usize = 5000;
/// The open line of a stream, and the one that has just closed.
const LINES_IN_A_FRAME: usize = 2;
const MOST_LINES_KEPT: usize = 20_000;

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(two_face::syntax::extra_newlines);

/// The first prefix that matches the innermost scope wins.
static ROLES: LazyLock<Vec<(Scope, Role)>> = LazyLock::new(|| {
    let roles = [
        ("comment", Role::Comment),
        ("string", Role::String),
        ("constant", Role::Number),
        ("keyword.operator", Role::Text),
        ("keyword", Role::Keyword),
        ("storage", Role::Keyword),
        ("entity.name.tag", Role::Keyword),
        ("entity.name.function", Role::Function),
        ("support.function", Role::Function),
        ("support.macro", Role::Function),
        ("variable.function", Role::Function),
        ("entity", Role::Type),
        ("support.type", Role::Type),
        ("support.class", Role::Type),
        ("markup.heading", Role::Heading),
        ("markup.inserted", Role::Success),
        ("markup.deleted", Role::Error),
    ];
    roles.into_iter().filter_map(|(scope, role)| Some((Scope::new(scope).ok()?, role))).collect()
});

pub(crate) type Tokens = Vec<(Range<usize>, Role)>;

/// A highlighted line, and the parser's state after it.
#[derive(Debug)]
struct Parsed {
    tokens: Tokens,
    /// Unset for a language that has no grammar.
    state: Option<(ParseState, ScopeStack)>,
}

/// Remembers lines by all the code up to them, so streaming and resizing parse only what is new.
#[derive(Default)]
pub(crate) struct Highlighter {
    parsed: HashMap<u64, Arc<Parsed>>,
    /// The languages whose grammars have been compiled.
    ready: HashSet<String>,
    wanted: Option<Highlighting>,
    /// A job is out.
    is_waiting: bool,
}

/// Lines that would take too long within a frame: a grammar compiles on its first use. They are plain until this is run.
#[derive(Debug)]
pub struct Highlighting {
    language: String,
    before: Option<Arc<Parsed>>,
    lines: Vec<(u64, String)>,
}

#[derive(Debug)]
pub struct Highlighted {
    language: String,
    lines: Vec<(u64, Arc<Parsed>)>,
}

impl Highlighting {
    pub fn run(self) -> Highlighted {
        let Self { language, before, lines } = self;
        let mut last = before.unwrap_or_else(|| {
            let syntax = SYNTAXES.find_syntax_by_token(alias(&language));
            Arc::new(Parsed {
                tokens: Vec::new(),
                state: syntax.map(|syntax| (ParseState::new(syntax), ScopeStack::new())),
            })
        });
        let lines = lines.into_iter().map(|(key, line)| {
            last = Arc::new(parse(&line, &last));
            (key, Arc::clone(&last))
        });
        Highlighted { lines: lines.collect(), language }
    }
}

impl Highlighter {
    /// The tokens of each line. Together they cover it.
    pub fn highlight(&mut self, language: &str, lines: &[&str]) -> Vec<Tokens> {
        let lines_kept = if language.is_empty() { 0 } else { lines.len().min(LONGEST_BLOCK) };
        let mut hasher = DefaultHasher::new();
        language.hash(&mut hasher);
        let key = |line: &&str| {
            line.hash(&mut hasher);
            hasher.finish()
        };
        let keys: Vec<u64> = lines[..lines_kept].iter().map(key).collect();
        let known = keys.iter().take_while(|key| self.parsed.contains_key(key)).count();
        if known < keys.len() {
            let job = Highlighting {
                language: language.to_owned(),
                before: known.checked_sub(1).map(|last| Arc::clone(&self.parsed[&keys[last]])),
                lines: keys.iter().zip(lines).skip(known).map(|(key, line)| (*key, (*line).to_owned())).collect(),
            };
            if job.lines.len() <= LINES_IN_A_FRAME && self.ready.contains(language) {
                self.parsed.extend(job.run().lines);
            } else {
                self.wanted = Some(job);
            }
        }
        let tokens = |(index, line): (usize, &&str)| match keys.get(index).and_then(|key| self.parsed.get(key)) {
            Some(parsed) => parsed.tokens.clone(),
            None => plain(line),
        };
        lines.iter().enumerate().map(tokens).collect()
    }

    /// One job at a time: laying out again after it asks for whatever is still missing.
    pub fn take_job(&mut self) -> Option<Highlighting> {
        let job = self.wanted.take().filter(|_| !self.is_waiting)?;
        self.is_waiting = true;
        Some(job)
    }

    pub fn finish(&mut self, done: Highlighted) {
        self.is_waiting = false;
        self.ready.insert(done.language);
        self.parsed.extend(done.lines);
    }

    /// Streaming leaves every start of every line behind.
    pub fn shrink(&mut self) {
        if self.parsed.len() > MOST_LINES_KEPT {
            self.parsed.clear();
        }
    }
}

fn alias(language: &str) -> &str {
    match language {
        "shell" | "console" => "bash",
        "csharp" => "cs",
        "golang" => "go",
        "jsx" => "tsx",
        other => other,
    }
}

fn plain(line: &str) -> Tokens {
    vec![(0..line.len(), Role::Text)]
}

fn parse(line: &str, before: &Parsed) -> Parsed {
    let mut state = before.state.clone();
    let tokens = state.as_mut().and_then(|(state, scopes)| tokenize(line, state, scopes));
    Parsed { tokens: tokens.unwrap_or_else(|| plain(line)), state }
}

fn tokenize(line: &str, state: &mut ParseState, scopes: &mut ScopeStack) -> Option<Tokens> {
    if line.len() > LONGEST_LINE {
        return None;
    }
    let ended = format!("{line}\n");
    let operations = state.parse_line(&ended, &SYNTAXES).ok()?;
    let mut tokens = Vec::new();
    for (range, operation) in ScopeRangeIterator::new(&operations, &ended) {
        scopes.apply(operation).ok()?;
        let range = range.start..range.end.min(line.len());
        if !range.is_empty() {
            tokens.push((range, scopes.as_slice().iter().rev().find_map(role).unwrap_or(Role::Text)));
        }
    }
    Some(tokens)
}

fn role(scope: &Scope) -> Option<Role> {
    ROLES.iter().find(|(prefix, _)| prefix.is_prefix_of(*scope)).map(|(_, role)| *role)
}
