//! One change to a conversation, on its way into the database.

use rusqlite::{Connection, OptionalExtension, params};
use sconce_session::{Header, Id, SavedConversation, Turn};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DatabaseError, pictures, text};

/// A change to a conversation. Applying one twice does no harm, so the journal may repeat one after a kill.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Saves the header, and perhaps a turn. `before` is the header as this chat last saved or read it. A conversation
    /// is stored from its first turn on.
    Save { before: Box<Header>, header: Box<Header>, turn: Option<Box<Turn>> },
    /// Removes a turn. Removing the last one removes the conversation.
    RemoveTurn { conversation: Id, turn: Id },
}

impl Change {
    pub fn conversation(&self) -> Id {
        match self {
            Self::Save { header, .. } => header.id,
            Self::RemoveTurn { conversation, .. } => *conversation,
        }
    }

    pub fn turn(&self) -> Option<&Turn> {
        if let Self::Save { turn, .. } = self { turn.as_deref() } else { None }
    }

    pub(super) fn turn_mut(&mut self) -> Option<&mut Turn> {
        if let Self::Save { turn, .. } = self { turn.as_deref_mut() } else { None }
    }

    pub(super) fn starts_conversation(&self) -> bool {
        matches!(self, Self::Save { before, header, .. } if before.id != header.id)
    }

    /// Whether `earlier` holds nothing but an older state of the same turn, as while a reply streams.
    pub(super) fn supersedes(&self, earlier: &Self) -> bool {
        let Self::Save { before, header, turn: Some(turn) } = earlier else { return false };
        before == header && self.conversation() == header.id && self.turn().is_some_and(|own| own.id == turn.id)
    }

    pub(super) fn write(&self, database: &Connection) -> Result<(), DatabaseError> {
        match self {
            Self::RemoveTurn { conversation, turn } => {
                pictures::check_removable(database, *conversation, Some(*turn))?;
                database.execute("DELETE FROM turns WHERE conversation = ?1 AND id = ?2", [conversation, turn])?;
            }
            Self::Save { before, header, turn } => {
                let stored = database.query_row("SELECT header FROM conversations WHERE id = ?1", [header.id], text);
                let stored = stored.optional()?.and_then(|json| serde_json::from_str(&json).ok());
                let header = stored.map_or_else(|| Ok(Header::clone(header)), |it| merged(&it, before, header))?;
                match turn {
                    Some(turn) => write_turn(database, &header, turn)?,
                    None => {
                        let row = params![header.id, header.title, serde_json::to_string(&header)?];
                        database.execute("UPDATE conversations SET title = ?2, header = ?3 WHERE id = ?1", row)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Does to a conversation in memory what [`Self::write`] does in the database.
    pub(super) fn apply(&self, saved: &mut SavedConversation) -> Result<(), DatabaseError> {
        match self {
            Self::RemoveTurn { turn, .. } => saved.turns.retain(|old| old.id != *turn),
            Self::Save { before, header, turn } => {
                saved.header =
                    if saved.turns.is_empty() { Header::clone(header) } else { merged(&saved.header, before, header)? };
                if let Some(turn) = turn.as_deref() {
                    match saved.turns.iter_mut().rfind(|old| old.id == turn.id) {
                        Some(old) => *old = turn.clone(),
                        None => saved.turns.push(turn.clone()),
                    }
                }
            }
        }
        Ok(())
    }
}

pub(super) fn write_turn(database: &Connection, header: &Header, turn: &Turn) -> Result<(), DatabaseError> {
    database.execute(
        "INSERT INTO conversations VALUES (?1, ?2, ?3, unixepoch('subsec'))
         ON CONFLICT DO UPDATE SET title = ?2, header = ?3, updated_at = excluded.updated_at",
        params![header.id, header.title, serde_json::to_string(header)?],
    )?;
    database.execute(
        "INSERT INTO turns (conversation, id, turn, text, prompt) VALUES (?1, ?2, ?3, ?4, ?5)
         ON CONFLICT DO UPDATE SET turn = ?3, text = ?4, prompt = ?5",
        params![header.id, turn.id, serde_json::to_string(turn)?, turn.to_text(), turn.prompt()],
    )?;
    pictures::write(database, header.id, turn)
}

/// Applies to `stored` only the fields that this chat changed, so that another chat's changes stay.
fn merged(stored: &Header, before: &Header, after: &Header) -> Result<Header, DatabaseError> {
    let mut value = serde_json::to_value(stored)?;
    merge(&mut value, &serde_json::to_value(before)?, &serde_json::to_value(after)?);
    // The conversation reopens where the last chat to save it was, with that chat's model.
    Ok(Header { head: after.head, model: after.model.clone(), ..serde_json::from_value(value)? })
}

fn merge(stored: &mut Value, before: &Value, after: &Value) {
    match (stored, before, after) {
        _ if before == after => {}
        (Value::Object(stored), Value::Object(before), Value::Object(after)) => {
            stored.retain(|key, _| after.contains_key(key) || !before.contains_key(key));
            for (key, value) in after.iter().filter(|(key, value)| before.get(*key) != Some(value)) {
                merge(stored.entry(key).or_insert(Value::Null), before.get(key).unwrap_or(&Value::Null), value);
            }
        }
        (stored, ..) => *stored = after.clone(),
    }
}
