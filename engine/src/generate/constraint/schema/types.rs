//! Which of JSON's types a schema allows.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::{Schema, constants, list};

/// A set of JSON's types. Integers count as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Types(u8);

const NAMES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const NUMBER: Self = Self(4);
    pub const STRING: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const ALL: Self = Self(63);

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Reads the value of the keyword `type`.
    pub fn named(names: &Value) -> Option<Self> {
        let one = |name: &Value| {
            let name = if name == "integer" { "number" } else { name.as_str()? };
            NAMES.iter().position(|&known| known == name).map(|index| Self(1 << index))
        };
        match names {
            Value::Array(names) => names.iter().try_fold(Self::NONE, |all, name| Some(all | one(name)?)),
            name => one(name),
        }
    }

    /// The types that `node` allows by its own `type`, `const` and `enum`.
    pub fn stated(node: &Value) -> Self {
        let of_all = |values: &[Value]| values.iter().map(Self::of).fold(Self::NONE, Self::bitor);
        match node {
            Value::Bool(false) => Self::NONE,
            _ => Self::named(&node["type"]).unwrap_or(Self::ALL) & constants(node).map_or(Self::ALL, of_all),
        }
    }

    pub fn names(self) -> Vec<&'static str> {
        (0..).zip(NAMES).filter(|(index, _)| self.0 >> index & 1 == 1).map(|(_, name)| name).collect()
    }

    pub fn contains(self, other: Self) -> bool {
        self & other == other
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Schema {
    /// The types that a value of `node` may have. An object that would have to contain itself is no value.
    pub fn types(&self, node: &Value) -> Types {
        let is_empty = |node: Option<&Value>| node.is_some_and(|node| self.types(node) == Types::NONE);
        let mut types = Types::stated(node);
        if list(&node["required"]).iter().filter_map(Value::as_str).any(|key| is_empty(node["properties"].get(key))) {
            types = types.without(Types::OBJECT);
        }
        let first_item = node["prefixItems"].get(0).or(node.get("items"));
        if node["minItems"].as_u64() > Some(0) && is_empty(first_item) {
            types = types.without(Types::ARRAY);
        }
        if let Some(branches) = node.get("anyOf") {
            types = types & list(branches).iter().map(|branch| self.types(branch)).fold(Types::NONE, Types::bitor);
        }
        if let Some((index, _)) = self.target(node) {
            types = types & self.definition_types[index];
        }
        list(&node["allOf"]).iter().map(|part| self.types(part)).fold(types, Types::bitand)
    }

    /// Finds the types of the definitions, which may refer to each other, as a least fixed point.
    pub(super) fn settle_types(&mut self) {
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            // A definition comes before those that it was the first to refer to.
            for index in (0..self.definitions.len()).rev() {
                let types = self.types(&self.definitions[index]);
                has_changed |= std::mem::replace(&mut self.definition_types[index], types) != types;
            }
        }
    }
}
