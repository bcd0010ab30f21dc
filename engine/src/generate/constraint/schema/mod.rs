//! Reads a JSON Schema into the part that a grammar can enforce, and lists the keywords that are left.
//!
//! llguidance ignores some keywords and loosens others without a word. So it is given only keywords that it enforces
//! exactly, and every value that the result allows is valid, apart from what [`Schema::unenforced`] lists.

mod formats;
mod one_of;
pub mod pattern;
mod reader;
mod size;
mod types;

use std::collections::HashSet;
use std::fmt;

use reader::Reader;
use serde_json::{Value, json};
pub use size::SCHEMA_BYTES;
pub use types::Types;

/// The start of every `$ref` of a schema that has been read. The index of a definition follows.
const DEFINITIONS: &str = "#/$defs/";

/// The keywords that apply other schemas to the same value. `oneOf` has become `anyOf`.
pub const APPLICATORS: [&str; 3] = ["$ref", "allOf", "anyOf"];

pub struct Schema {
    pub root: Value,
    /// The targets of the references.
    definitions: Vec<Value>,
    definition_types: Vec<Types>,
    pub unenforced: Vec<Unenforced>,
}

/// A keyword that the grammar leaves out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unenforced {
    pub keyword: String,
    /// The JSON pointer of the schema that has the keyword.
    pub place: String,
    /// The end of a sentence that starts with the keyword.
    pub reason: String,
}

impl fmt::Display for Unenforced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` at {} {}", excerpt(&self.keyword), excerpt(&self.place), self.reason)
    }
}

impl Schema {
    /// The error is the end of a sentence about the schema.
    pub fn read(schema: &Value) -> Result<Self, String> {
        size::check_written(schema)?;
        let mut reader = Reader::new(schema);
        let root = reader.read_root()?;
        let Reader { definitions, mut unenforced, combines, inlines, .. } = reader;
        // A definition may have been read twice.
        let mut known = HashSet::new();
        unenforced.retain(|keyword| known.insert(keyword.clone()));
        let definition_types = vec![Types::NONE; definitions.len()];
        let mut schema = Self { root, definitions, definition_types, unenforced };
        if inlines {
            size::check_expanded(&schema, combines)?;
        }
        schema.settle_types();
        if schema.types(&schema.root) == Types::NONE {
            return Err("allows no value at all".into());
        }
        Ok(schema)
    }

    /// The index and the schema of the definition that `node` refers to, if it has a `$ref`.
    pub fn target(&self, node: &Value) -> Option<(usize, &Value)> {
        let index = node["$ref"].as_str()?.strip_prefix(DEFINITIONS)?.parse().ok()?;
        Some((index, self.definitions.get(index)?))
    }

    /// `node` as a schema of its own, for the values of these `types`.
    pub fn standalone(&self, node: &Value, types: Types) -> Value {
        let mut schema = if node.is_object() && types.contains(self.types(node)) {
            node.clone()
        } else {
            json!({"type": types.names(), "allOf": [node]})
        };
        if schema.to_string().contains(DEFINITIONS) {
            schema["$defs"] = self.definitions.clone().into();
        }
        schema
    }
}

/// The members of a list, or none if it is absent.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The only values that `node` allows, if it lists them.
pub fn constants(node: &Value) -> Option<&[Value]> {
    node.get("const").map(std::slice::from_ref).or_else(|| node.get("enum").map(list))
}

/// The start of a text from a schema, for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(160) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
