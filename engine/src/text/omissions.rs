//! Finds the messages that a template leaves out.
//!
//! A template may trim or rewrite what it keeps, so its output cannot be searched for the messages themselves. Instead
//! it renders once more, with a numbered marker at each end of each message.

use sconce_protocol::{Message, Role, Tool};

use super::ChatFormat;
use super::template::TemplateOptions;
use super::tools::template_input;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    Whole,
    /// The message's start or its end is missing.
    Part,
}

impl ChatFormat {
    /// Returns one entry for each message, or no entries if the marked conversation does not render.
    pub fn omissions(
        &self,
        mut messages: Vec<Message>,
        tools: &[Tool],
        options: TemplateOptions,
    ) -> Vec<Option<Omission>> {
        // A template that leaves out a picture is refused when it renders the prompt.
        messages.iter_mut().for_each(|message| message.pictures.clear());
        // Digits pass through every template filter unchanged, and no message can contain these random ones.
        let key = format!("{:020}", fastrand::u64(..));
        let mut found = vec![true; 2 * messages.len()];
        // Many templates leave out the words with which the model leads up to a call, as it is trained to find them.
        let is_checked = |message: &Message| !message.content.trim().is_empty() && message.tool_calls.is_empty();
        for (index, message) in messages.iter_mut().enumerate().filter(|(_, message)| is_checked(message)) {
            let (start, end) = (2 * index, 2 * index + 1);
            message.content = format!("{key}{start} {} {key}{end} .", message.content);
            found[start..=end].fill(false);
        }
        let roles: Vec<_> = messages.iter().map(|message| message.role).collect();
        let Ok(support) = self.tools_for(&messages, tools) else { return Vec::new() };
        let input = template_input(support, messages, tools);
        let Ok(text) = self.template_for(support).render(&input, options, None) else { return Vec::new() };
        for marker in text.split(&key).skip(1).filter_map(|rest| rest.split_once(' ')?.0.parse::<usize>().ok()) {
            if let Some(found) = found.get_mut(marker) {
                *found = true;
            }
        }
        let omission = |(role, &[start, end]): (Role, &[bool; 2])| match (start, end) {
            (true, true) => None,
            (false, false) => Some(Omission::Whole),
            // Templates cut the reasoning off the start of an earlier reply, as the model is trained to find it.
            (false, true) if role == Role::Assistant => None,
            _ => Some(Omission::Part),
        };
        roles.into_iter().zip(found.as_chunks().0).map(omission).collect()
    }
}
