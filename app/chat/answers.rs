//! Picks the terminal's answers to the chat's questions out of the key events.
//!
//! crossterm reads `ESC ] 11;rgb:… ESC \` as Alt+], letters and Alt+\, and `ESC P >|… ESC \` likewise. Reading the
//! answers from among the keys means that the chat never waits for a silent terminal, and loses no key.

use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};

use super::keyboard::pasted_char;

/// Asks the terminal for its name (XTVERSION) and for its background colour.
pub const QUESTIONS: &str = "\x1b[>q\x1b]11;?\x1b\\";
const NAME_START: &str = ">|";
const BACKGROUND_START: &str = "11;rgb";

#[derive(Debug, PartialEq)]
pub enum Answer {
    /// The terminal's name and version, as `kitty(0.26.5)`.
    Name(String),
    Background {
        light: bool,
    },
}

#[derive(Default)]
pub struct Answers {
    /// The keys that may turn out to be an answer, from its opening key on, and how that answer's text would start.
    held: Option<(Vec<Event>, &'static str)>,
}

impl Answers {
    /// Returns the events that are real keys, and the answers that were among them.
    pub fn take_from(&mut self, events: Vec<Event>) -> (Vec<Event>, Vec<Answer>) {
        let is = |event: &Event, c, modifiers| *event == Event::Key(KeyEvent::new(KeyCode::Char(c), modifiers));
        let (mut keys, mut answers) = (Vec::new(), Vec::new());
        for event in events {
            let Some((mut held, start)) = self.held.take() else {
                if is(&event, ']', KeyModifiers::ALT) {
                    self.held = Some((vec![event], BACKGROUND_START));
                } else if is(&event, 'P', KeyModifiers::ALT | KeyModifiers::SHIFT) {
                    self.held = Some((vec![event], NAME_START));
                } else {
                    keys.push(event);
                }
                continue;
            };
            let text: String = held.iter().chain([&event]).filter_map(pasted_char).collect();
            let fits = text.starts_with(start) || start.starts_with(&text);
            if is(&event, '\\', KeyModifiers::ALT) || is(&event, 'g', KeyModifiers::CONTROL) {
                answers.extend(parse(&text));
            } else if fits && pasted_char(&event).is_some() {
                held.push(event);
                self.held = Some((held, start));
            } else {
                keys.extend(held.into_iter().chain([event]));
            }
        }
        // Alt+Shift+P by itself is a key that the user may have bound.
        if let Some((held, _)) = self.held.take_if(|(held, start)| held.len() == 1 && *start == NAME_START) {
            keys.extend(held);
        }
        (keys, answers)
    }
}

fn parse(text: &str) -> Option<Answer> {
    match text.strip_prefix(NAME_START) {
        Some(name) => Some(Answer::Name(name.to_owned())),
        None => is_light(text).map(|light| Answer::Background { light }),
    }
}

/// Whether the colour in `11;rgb:RRRR/GGGG/BBBB` is light. Each part has one to four hex digits.
fn is_light(reply: &str) -> Option<bool> {
    let share = |hex: &str| Some(f64::from(u16::from_str_radix(hex, 16).ok()?) / (16_f64.powi(hex.len() as i32) - 1.0));
    let mut parts = reply.split_once(':')?.1.split('/').map(share);
    let luma: f64 = [0.299, 0.587, 0.114].into_iter().map(|weight| Some(weight * parts.next()??)).sum::<Option<_>>()?;
    Some(luma > 0.5)
}
