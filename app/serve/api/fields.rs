//! The fields of a JSON object in a request. A parser takes those that it applies, and what is left is refused.

use sconce_protocol::{Code, Diagnostic};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::serve::refusal::Refusal;

pub struct Fields {
    /// Where the object is in the request, as `messages[2].`.
    path: String,
    map: Map<String, Value>,
}

/// Whether a value says nothing. Clients send such values for the fields that they do not use.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

impl Fields {
    pub fn new(map: Map<String, Value>) -> Self {
        Self { path: String::new(), map }
    }

    /// Takes out the fields that the user has told the server to ignore, and warns if the request had any.
    pub fn leave_out(&mut self, names: &[String]) -> Option<Diagnostic> {
        let found: Vec<_> = names.iter().filter(|name| self.take_given(name).is_some()).map(String::as_str).collect();
        let (message, hint) = ("The server is set to ignore it.", "See `ignored_fields` under [serve] in config.toml.");
        (!found.is_empty()).then(|| Diagnostic::new(Code::SettingIgnored, found.join(", "), message, hint))
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}{key:.60}", self.path).trim_end_matches('.').to_owned()
    }

    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> Refusal {
        Refusal::invalid(self.name(key), format!("It cannot be read: {problem:.300}."), "Correct the request.")
    }

    /// Refuses a field that would change the reply. `reason` is a sentence that quotes no text of the conversation.
    pub fn unsupported(&self, key: &str, reason: &str) -> Refusal {
        let hint = match self.path.as_str() {
            "" => "Leave it out. If the client cannot, add it to `ignored_fields` under [serve] in config.toml.",
            _ => "Leave it out.",
        };
        Diagnostic::new(Code::FieldUnsupported, self.name(key), reason, hint).into()
    }

    /// Takes a field, unless it is absent or null.
    pub fn take_value(&mut self, key: &str) -> Option<Value> {
        self.map.shift_remove(key).filter(|value| !value.is_null())
    }

    /// Takes a field, unless it says nothing.
    pub fn take_given(&mut self, key: &str) -> Option<Value> {
        self.take_value(key).filter(|value| !is_blank(value))
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Refusal> {
        let parse = |value| serde_json::from_value(value).map_err(|error| error.to_string());
        self.take_value(key).map(parse).transpose().map_err(|problem| self.invalid(key, problem))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, Refusal> {
        self.take(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> Refusal {
        Refusal::invalid(self.name(key), "The request lacks it.", "Add it.")
    }

    /// Views the value of `key`, which has been taken, as an object.
    pub fn within(&self, key: &str, value: Value) -> Result<Self, Refusal> {
        match value {
            Value::Object(map) => Ok(Self { path: format!("{}{key}.", self.path), map }),
            _ => Err(self.invalid(key, "it is not an object")),
        }
    }

    /// Takes an object, which is empty if it is absent.
    pub fn object(&mut self, key: &str) -> Result<Self, Refusal> {
        let value = self.take_value(key).unwrap_or_else(|| Map::new().into());
        self.within(key, value)
    }

    /// Views the value of `key`, which has been taken, as a list of objects.
    pub fn items(&self, key: &str, value: Value) -> Result<Vec<Self>, Refusal> {
        let Value::Array(items) = value else { return Err(self.invalid(key, "it is not a list")) };
        items.into_iter().enumerate().map(|(index, item)| self.within(&format!("{key}[{index}]"), item)).collect()
    }

    /// Takes a list of objects, which is empty if it is absent.
    pub fn list(&mut self, key: &str) -> Result<Vec<Self>, Refusal> {
        self.take_value(key).map_or(Ok(Vec::new()), |value| self.items(key, value))
    }

    pub fn peek(&self, key: &str) -> &Value {
        self.map.get(key).unwrap_or(&Value::Null)
    }

    /// Takes all the fields that are left.
    pub fn rest(&mut self) -> Value {
        std::mem::take(&mut self.map).into()
    }

    /// Drops fields that cannot change a reply, such as labels for billing and hints for a provider's cache.
    pub fn skip(&mut self, keys: &[&str]) {
        self.map.retain(|key, _| !keys.contains(&key.as_str()));
    }

    /// Takes a field that sconce cannot apply. Only a `neutral` value, which asks for nothing, passes.
    pub fn only(&mut self, key: &str, neutral: &[Value], reason: &str) -> Result<(), Refusal> {
        let is_equal = |a: &Value, b: &Value| a == b || a.as_f64().is_some() && a.as_f64() == b.as_f64();
        match self.take_given(key) {
            Some(value) if !neutral.iter().any(|it| is_equal(it, &value)) => Err(self.unsupported(key, reason)),
            _ => Ok(()),
        }
    }

    /// Refuses the first field that is left. Nothing tells that an unknown field would not change the reply.
    pub fn finish(self) -> Result<(), Refusal> {
        match self.map.iter().find(|(_, value)| !is_blank(value)) {
            Some((key, _)) => Err(self.unsupported(key, "sconce does not apply this field.")),
            None => Ok(()),
        }
    }
}
