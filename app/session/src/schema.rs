//! The JSON Schema that the answers of a conversation obey.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    /// The name of the file that it was read from.
    pub name: String,
    /// It is stored as one text. The history merges a header key by key, which could mix two schemas and would lose the
    /// order of their properties.
    #[serde(with = "as_text")]
    pub json: Value,
}

mod as_text {
    use serde::{Deserialize, Deserializer, Serializer, de};
    use serde_json::Value;

    pub fn serialize<S: Serializer>(json: &Value, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(json)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
