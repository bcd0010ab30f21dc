//! What the parser makes of a reply.

use sconce_protocol::CallEvent;

#[derive(Clone, Debug, PartialEq)]
pub enum Parsed {
    Reasoning(String),
    Answer(String),
    Call(CallEvent),
}

/// The parts of a reply in order, with neighbouring texts of one kind joined.
#[derive(Debug, Default, PartialEq)]
pub struct Output(pub Vec<Parsed>);

impl Output {
    pub fn push(&mut self, next: Parsed) {
        match (self.0.last_mut(), &next) {
            (Some(Parsed::Reasoning(text)), Parsed::Reasoning(more))
            | (Some(Parsed::Answer(text)), Parsed::Answer(more))
            | (Some(Parsed::Call(CallEvent::Text(text))), Parsed::Call(CallEvent::Text(more))) => text.push_str(more),
            _ => self.0.push(next),
        }
    }
}
