//! Syntax highlighting, by the theme's roles.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use syntect::easy::ScopeRangeIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};

use crate::theme::Role;

/// Grammars take too long over minified code.
const LONGEST_LINE: usize = 500;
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
struct Parsed {
    tokens: Tokens,
    state: ParseState,
    scopes: ScopeStack,
}

/// Remembers lines by all the code up to them, so streaming and resizing parse only what is new.
#[derive(Default)]
pub(crate) struct Highlighter {
    parsed: HashMap<u64, Rc<Parsed>>,
}

impl Highlighter {
    /// The tokens of each line. Together they cover it.
    pub fn highlight(&mut self, language: &str, lines: &[&str]) -> Vec<Tokens> {
        let syntax = (!language.is_empty()).then(|| SYNTAXES.find_syntax_by_token(alias(language))).flatten();
        let Some(syntax) = syntax else { return lines.iter().map(|line| plain(line)).collect() };
        if self.parsed.len() > MOST_LINES_KEPT {
            self.parsed.clear();
        }
        let mut hasher = DefaultHasher::new();
        language.hash(&mut hasher);
        let mut last =
            Rc::new(Parsed { tokens: Vec::new(), state: ParseState::new(syntax), scopes: ScopeStack::new() });
        let tokens = |line: &&str| {
            line.hash(&mut hasher);
            last = Rc::clone(self.parsed.entry(hasher.finish()).or_insert_with(|| Rc::new(parse(line, &last))));
            last.tokens.clone()
        };
        lines.iter().map(tokens).collect()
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
    let (mut state, mut scopes) = (before.state.clone(), before.scopes.clone());
    let tokens = tokenize(line, &mut state, &mut scopes).unwrap_or_else(|| plain(line));
    Parsed { tokens, state, scopes }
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
