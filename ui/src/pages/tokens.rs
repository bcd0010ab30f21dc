//! The page of `/tokens`: the last reply's tokens with their probabilities, and going on from an alternative.

use std::ops::Range;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::style::Style;
use sconce_protocol::{Candidate, Message, Role, TokenChoice};

use super::{LastReply, Page, column, list_row, moved};
use crate::format::{self, count};
use crate::text::{Row, Sheet, Span, wrap};
use crate::theme::{ColorRole, Theme};

/// A token is marked as unsure, or as unlikely, below these probabilities.
const UNSURE: f32 = 0.5;
const UNLIKELY: f32 = 0.15;

#[derive(Clone, Copy, Default)]
pub(crate) struct TokenCursor {
    token: usize,
    /// The alternative that is chosen in the place of the token, if any.
    pub alternative: Option<usize>,
}

impl LastReply {
    pub fn moved(&self, cursor: TokenCursor, key: KeyEvent) -> TokenCursor {
        let (index, length) = (cursor.token, self.tokens.len());
        let token = match key.code {
            KeyCode::Up | KeyCode::Down => {
                let rows = 1 + self.tokens.get(index).map_or(0, |token| token.alternatives.len());
                let row = moved(cursor.alternative.map_or(0, |alternative| alternative + 1), key, rows);
                return TokenCursor { alternative: row.checked_sub(1), ..cursor };
            }
            KeyCode::Left => moved(index, KeyCode::Up.into(), length),
            KeyCode::Right => moved(index, KeyCode::Down.into(), length),
            KeyCode::Tab => {
                let mut later = (1..=length).map(|step| (index + step) % length);
                later.find(|next| self.tokens[*next].chosen.probability < UNSURE).unwrap_or(index)
            }
            _ => moved(index, key, length),
        };
        TokenCursor { token, alternative: None }
    }

    pub fn tokens_page(&self, theme: &Theme, width: usize, cursor: TokenCursor) -> Page {
        let index = cursor.token.min(self.tokens.len().saturating_sub(1));
        let (mut body, mut line) = (Sheet::new(width), Vec::new());
        for (at, token) in self.tokens.iter().enumerate() {
            let style = certainty(theme, token.chosen.probability);
            let text = token.chosen.text.replace('\n', "↵");
            line.push(Span::symbol(text, if at == index { style.reversed() } else { style }, at..at + 1));
            if token.chosen.text.ends_with('\n') || at + 1 == self.tokens.len() {
                wrap(&std::mem::take(&mut line), width - 1).into_iter().for_each(|row| body.push(row));
            }
        }
        let focus = body.rows.iter().position(|row| row.sources().any(|source| source.start == index)).unwrap_or(0);

        let mut details = Sheet::new(width);
        if let Some(token) = self.tokens.get(index) {
            details.push(candidate_row(theme, &token.chosen, cursor.alternative.is_none(), width));
            for (at, other) in token.alternatives.iter().enumerate() {
                details.push(candidate_row(theme, other, cursor.alternative == Some(at), width));
            }
        }
        let aside = format!("token {} of {}", count(index + 1), count(self.tokens.len()));
        let keys = match cursor.alternative {
            Some(_) => "Enter go on from this one, as a new version · ↑↓ choose · Esc close",
            None => "←→ step · Tab next unsure one · ↑↓ choose another · Esc close",
        };
        Page { title: "Tokens", aside, body, focus, details, keys, ..Page::default() }
    }

    /// Returns the start of `reply` up to the cursor with the chosen alternative after it, and the tokens of that.
    pub fn branch(&self, reply: &Message, cursor: TokenCursor) -> Result<(Message, Vec<TokenChoice>), String> {
        let mut tokens = self.tokens.get(..=cursor.token).ok_or("That token is gone.")?.to_vec();
        let last = &mut tokens[cursor.token];
        let other = cursor.alternative.and_then(|index| last.alternatives.get_mut(index)).ok_or("Choose a token.")?;
        if other.is_marker {
            return Err("That token is a marker, and a reply can only go on from text.".to_owned());
        }
        std::mem::swap(&mut last.chosen, other);
        let start = String::from_utf8(spelled(&tokens)).map_err(|_| "That token is only a part of a character.")?;

        // The tokens also spell what the reply does not show, such as the tags around its reasoning.
        let whole = String::from_utf8_lossy(&spelled(&self.tokens)).into_owned();
        let at = spelled(&self.tokens[..cursor.token]).len();
        let place =
            |text: &str, found: Option<usize>| Some(found.filter(|_| !text.is_empty())?).map(|it| it..it + text.len());
        let (reasoning, answer) = (reply.reasoning_content.trim(), reply.content.trim());
        let (reasoning, answer) = (place(reasoning, whole.find(reasoning)), place(answer, whole.rfind(answer)));
        let is_blank = |range: Range<usize>| whole.get(range).is_some_and(|text| text.trim().is_empty());
        let is_open = |reasoning: &Range<usize>| {
            let since = self.tokens[..cursor.token].iter().rev();
            let mut since = since.take_while(|token| token.chosen.is_marker || token.chosen.text.trim().is_empty());
            at < reasoning.end || is_blank(reasoning.end..at) && !since.any(|token| token.chosen.is_marker)
        };
        let from = |part: &Range<usize>| start.get(part.start.min(at)..).unwrap_or_default().trim_start().to_owned();
        let mut message = Message::new(Role::Assistant, "");
        match (reasoning, answer) {
            _ if cursor.token == 0 => message.content = start.trim_start().to_owned(),
            (Some(part), _) if (at >= part.start || is_blank(at..part.start)) && is_open(&part) => {
                message.reasoning_content = from(&part);
            }
            (_, Some(part)) if at >= part.start || is_blank(at..part.start) => {
                (message.reasoning_content, message.content) = (reply.reasoning_content.clone(), from(&part));
                if message.content.is_empty() {
                    message.reasoning_content.clear();
                }
            }
            _ => return Err("That place is not in the text of the reply.".to_owned()),
        }
        if message.content.is_empty() && message.reasoning_content.is_empty() {
            return Err("A reply cannot start with white space.".to_owned());
        }
        Ok((message, tokens))
    }
}

/// The bytes of the tokens that are text. A label spells a byte that is only part of a character as `<0xF0>`.
fn spelled(tokens: &[TokenChoice]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for token in tokens.iter().filter(|token| !token.chosen.is_marker) {
        let mut rest = token.chosen.text.as_str();
        while let Some(first) = rest.chars().next() {
            let digits = rest.strip_prefix("<0x").and_then(|rest| rest.get(..3)?.strip_suffix('>'));
            let (taken, later) = rest.split_at(if digits.is_some() { "<0x00>".len() } else { first.len_utf8() });
            match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
                Some(byte) => bytes.push(byte),
                None => bytes.extend(taken.bytes()),
            }
            rest = later;
        }
    }
    bytes
}

fn certainty(theme: &Theme, probability: f32) -> Style {
    match probability {
        ..UNLIKELY => theme.style(ColorRole::Error).underlined().bold(),
        ..UNSURE => theme.style(ColorRole::Warning).underlined(),
        _ => Style::new(),
    }
}

fn candidate_row(theme: &Theme, candidate: &Candidate, chosen: bool, width: usize) -> Row {
    let mut spans = column(Span::new(format!("“{}”", candidate.text.replace('\n', "↵")), Style::new()), 20);
    let (bar, _) = format::bar(f64::from(candidate.probability), (width - 32).min(40));
    spans.push(Span::new(format!("{:>6.1}%  ", candidate.probability * 100.0), Style::new()));
    spans.push(Span::new(bar, theme.style(if chosen { ColorRole::Accent } else { ColorRole::Muted })));
    list_row(theme, spans, chosen, width)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Branches a reply whose tokens are cut at `|` at each token in turn, to the alternative `X`.
    fn branches(tokens: &str, reasoning: &str, answer: &str) -> Vec<String> {
        let token = |text: &str| {
            let mut token = TokenChoice::default();
            (token.chosen, token.alternatives) = (Candidate::new(text, 0.5), vec![Candidate::new("X", 0.1)]);
            token.chosen.is_marker = ["<think>", "</think>", "<end>"].contains(&text);
            token
        };
        let last = LastReply { tokens: tokens.split('|').map(token).collect(), ..LastReply::default() };
        let mut reply = Message::new(Role::Assistant, answer);
        reply.reasoning_content = reasoning.to_owned();
        let branch = |token| match last.branch(&reply, TokenCursor { token, alternative: Some(0) }) {
            Ok((message, _)) => format!("{}/{}", message.reasoning_content, message.content),
            Err(_) => "refused".to_owned(),
        };
        (0..last.tokens.len()).map(branch).collect()
    }

    #[test]
    fn an_alternative_lands_in_the_reasoning_or_the_answer_as_its_token_did() {
        let found = branches("<think>|\n|Yes|\n|</think>|\n\n|Yes|.|<end>", "Yes", "Yes.");
        assert_eq!(found, ["/X", "X/", "X/", "YesX/", "Yes\nX/", "Yes/X", "Yes/X", "Yes/YesX", "Yes/Yes.X"]);
        let found = branches("<|think|>|Hm|</|think|>|Ok", "Hm", "Ok");
        assert_eq!(found, ["/X", "refused", "refused", "X/", "HmX/", "refused", "refused", "Hm/X"]);
    }

    #[test]
    fn a_character_is_never_cut_in_two() {
        assert_eq!(branches(" a|<0xC3>|<0xA9>|b", "", "aéb"), ["/X", "/aX", "refused", "/aéX"]);
    }
}
