//! The tree of a formula, and TeX's rules for the spaces between its nodes.

/// What a symbol does in a formula, which decides the spaces around it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Ordinary,
    Number,
    Text,
    Function,
    /// A large operator, such as `∑`.
    Large,
    Binary,
    /// A plus or minus with no operand before it.
    Sign,
    Relation,
    Open,
    Close,
    /// A delimiter that may open, close or separate, such as `|`.
    Bar,
    Punctuation,
}

/// A mark that stretches over or under several symbols.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stroke {
    Overline,
    Underline,
    Arrow,
    Overbrace,
    Underbrace,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Symbol(String, Class),
    /// So many blank cells.
    Space(usize),
    Scripts(Box<Scripts>),
    Fraction(Vec<Node>, Vec<Node>),
    Binomial(Vec<Node>, Vec<Node>),
    Root {
        index: Vec<Node>,
        radicand: Vec<Node>,
    },
    Fenced {
        open: Option<char>,
        body: Vec<Node>,
        close: Option<char>,
    },
    Stroked(Stroke, Vec<Node>),
    Boxed(Vec<Node>),
    Grid(Grid),
}

/// A base with its scripts, either of which may be empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Scripts {
    pub base: Node,
    pub below: Vec<Node>,
    pub above: Vec<Node>,
    /// Whether a display puts the scripts under and over the base, like the limits of a sum.
    pub is_stacked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GridKind {
    Matrix,
    Cases,
    Aligned,
    Gathered,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alignment {
    Left,
    Center,
    Right,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Grid {
    pub kind: GridKind,
    /// The rows, each a list of cells.
    pub rows: Vec<Vec<Vec<Node>>>,
    /// The alignments that an `array` gives its columns.
    pub alignments: Vec<Alignment>,
    /// The columns that have a vertical rule before them.
    pub column_rules: Vec<usize>,
    /// The rows that have a horizontal rule above them.
    pub row_rules: Vec<usize>,
}

impl Grid {
    pub fn new(kind: GridKind) -> Self {
        Self { kind, rows: Vec::new(), alignments: Vec::new(), column_rules: Vec::new(), row_rules: Vec::new() }
    }

    /// Each row of aligned equations as one list. Every second `&` starts another equation.
    pub fn equations(&self) -> impl Iterator<Item = Vec<Node>> {
        self.rows.iter().map(|row| row.chunks(2).map(<[_]>::concat).collect::<Vec<_>>().join(&Node::Space(3)))
    }
}

impl Node {
    pub fn symbol(text: impl Into<String>, class: Class) -> Self {
        Self::Symbol(text.into(), class)
    }

    pub fn parenthesized(body: Vec<Node>) -> Self {
        Self::Fenced { open: Some('('), body, close: Some(')') }
    }

    /// The node without its scripts.
    pub fn base(&self) -> &Self {
        if let Self::Scripts(scripts) = self { &scripts.base } else { self }
    }

    pub fn class(&self) -> Class {
        if let Self::Symbol(_, class) = self.base() { *class } else { Class::Ordinary }
    }

    /// The text of a bare symbol, and otherwise nothing.
    pub fn text(&self) -> &str {
        if let Self::Symbol(text, _) = self { text } else { "" }
    }

    pub fn is_space(&self) -> bool {
        matches!(self, Self::Space(_))
    }
}

/// For each node, whether a space goes before it. In a script, only the names of functions are set apart.
pub fn gaps(nodes: &[Node], is_script: bool) -> Vec<bool> {
    use Class::*;
    let mut gaps = Vec::new();
    let mut before = Open;
    let mut follows_space = true;
    for node in nodes {
        if node.is_space() {
            gaps.push(false);
            follows_space = true;
            continue;
        }
        let lacks_operand = matches!(before, Binary | Sign | Relation | Open | Punctuation | Large | Function);
        let class =
            if lacks_operand && matches!(node.text(), "+" | "−" | "±" | "∓") { Sign } else { node.class() };
        let is_argument = class == Open || matches!(node.base(), Node::Fenced { open: Some('(' | '['), .. });
        let has_gap = match (before, class) {
            (Open | Sign, _) | (_, Close | Punctuation) | (Relation, Relation) => false,
            (Binary | Relation | Punctuation, _) | (_, Binary | Relation) => !is_script,
            (Function, _) => !is_argument,
            (Large, _) | (_, Function | Large) => true,
            _ => false,
        };
        gaps.push(has_gap && !follows_space && !node.base().text().starts_with(' '));
        follows_space = node.text().ends_with(' ');
        before = class;
    }
    gaps
}
