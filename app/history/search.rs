//! Finds conversations by their words. What the user types is never query syntax.

use std::collections::HashMap;

use rusqlite::Connection;
use sconce_session::{Header, Id, SavedConversation, Summary, Turn};

use super::{DatabaseError, text};

/// The characters of an excerpt before its match, and in all.
const LEAD: usize = 24;
const EXCERPT: usize = 160;

pub fn search(database: &Connection, words: &str) -> Result<Vec<Summary>, DatabaseError> {
    let hits = split(words).map(|word| Ok((word.to_lowercase(), turns_with(database, word)?)));
    let hits: Vec<_> = hits.collect::<Result<_, DatabaseError>>()?;

    let mut listing = database.prepare(
        "SELECT id, title, header, updated_at, (SELECT count(*) FROM turns WHERE conversation = conversations.id)
         FROM conversations ORDER BY updated_at DESC, id DESC",
    )?;
    let mut text_at = database.prepare("SELECT text FROM turns WHERE position = ?1")?;
    let mut found = Vec::new();
    for row in listing.query_map([], |row| <(Id, String, String, f64, u32)>::try_from(row))? {
        let (id, title, header, updated_at, turns) = row?;
        if !hits.iter().all(|(word, turns)| turns.contains_key(&id) || title.to_lowercase().contains(word)) {
            continue;
        }
        let excerpt = match hits.iter().find_map(|(word, turns)| Some((word, turns.get(&id)?))) {
            Some((word, position)) => excerpt(&text_at.query_row([position], text)?, word),
            None => String::new(),
        };
        let model = serde_json::from_str::<Header>(&header).ok().and_then(|header| header.model);
        found.push(Summary { id, title, model, updated_at: updated_at as i64, turns: turns as usize, excerpt });
    }
    Ok(found)
}

/// Returns what [`search`] would for a conversation that is not in the database yet.
pub fn summary(saved: &SavedConversation, words: &str) -> Option<Summary> {
    let SavedConversation { header, turns } = saved;
    let texts: Vec<String> = turns.iter().map(Turn::to_text).collect();
    let mut first_excerpt = None;
    for word in split(words).map(str::to_lowercase) {
        match texts.iter().find(|text| text.to_lowercase().contains(&word)) {
            Some(text) => first_excerpt = first_excerpt.or_else(|| Some(excerpt(text, &word))),
            None if header.title.to_lowercase().contains(&word) => {}
            None => return None,
        }
    }
    (!turns.is_empty()).then(|| Summary {
        id: header.id,
        title: header.title.clone(),
        model: header.model.clone(),
        updated_at: jiff::Timestamp::now().as_second(),
        turns: turns.len(),
        excerpt: first_excerpt.unwrap_or_default(),
    })
}

fn split(words: &str) -> impl Iterator<Item = &str> {
    words.split(|c: char| c.is_whitespace() || c == '\0').filter(|word| !word.is_empty())
}

/// Maps each conversation that holds `word` to the position of a turn that does.
fn turns_with(database: &Connection, word: &str) -> rusqlite::Result<HashMap<Id, i64>> {
    const INDEXED: &str = "SELECT conversation, min(position) FROM turns
        WHERE position IN (SELECT rowid FROM search WHERE search MATCH ?1) GROUP BY conversation";
    // The index knows nothing shorter than a trigram. Short words are common, so each scan tends to end early.
    const SCANNED: &str = "WITH hits AS MATERIALIZED (
            SELECT id, (SELECT position FROM turns WHERE conversation = conversations.id AND text LIKE ?1 ESCAPE '!')
                AS position FROM conversations)
        SELECT id, position FROM hits WHERE position IS NOT NULL";
    let (query, pattern) = if word.chars().count() >= 3 {
        (INDEXED, format!("\"{}\"", word.replace('"', "\"\"")))
    } else {
        (SCANNED, format!("%{}%", word.replace('!', "!!").replace('%', "!%").replace('_', "!_")))
    };
    database.prepare(query)?.query_map([pattern], |row| <(Id, i64)>::try_from(row))?.collect()
}

fn excerpt(text: &str, lowercase_word: &str) -> String {
    let lowercase = text.to_lowercase();
    let before = lowercase.find(lowercase_word).map_or(0, |at| lowercase[..at].chars().count());
    let skipped = before.saturating_sub(LEAD);
    let part: String = text.chars().skip(skipped).take(EXCERPT).collect();
    format!("{}{}", if skipped > 0 { "…" } else { "" }, part.split_whitespace().collect::<Vec<_>>().join(" "))
}
