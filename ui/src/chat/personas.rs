//! Choosing the persona of a conversation.

use sconce_protocol::Diagnostic;
use sconce_session::Persona;

use super::{Chat, Job};
use crate::Effect;

/// The name that stands for no persona.
pub(super) const NO_PERSONA: &str = "off";

impl Chat {
    /// Asks for a persona, or for the list if the name is empty.
    pub(super) fn ask_for_persona(&mut self, name: String) {
        if name == NO_PERSONA {
            self.take_persona(None);
            return self.note("There is no persona now.");
        }
        self.effects.push(if name.is_empty() { Effect::ListPersonas } else { Effect::LoadPersona(name) });
        self.job = Some(Job::Persona);
    }

    pub(super) fn personas_listed(&mut self, personas: Vec<(String, String)>, folder: &str) {
        if self.job.take_if(|job| matches!(job, Job::Persona)).is_some() {
            let in_force = self.transcript.header().persona.as_ref().map(|persona| &persona.name);
            let line = |(name, about): &(String, String)| {
                format!("{name}{}: {about}\n", if Some(name) == in_force { " (in force)" } else { "" })
            };
            let list: String = personas.iter().map(line).collect();
            let advice = if list.is_empty() { "There are no personas yet." } else { "/persona NAME chooses one." };
            self.note(format!("{list}{advice} A persona is a file NAME.md with a system prompt, in {folder}."));
        }
        self.completion.personas = personas;
    }

    pub(super) fn persona_loaded(&mut self, loaded: Result<(Box<Persona>, Vec<Diagnostic>), Diagnostic>) {
        self.job.take_if(|job| matches!(job, Job::Persona));
        match loaded {
            Ok((persona, mistakes)) => {
                let name = persona.name.clone();
                self.take_persona(Some(*persona));
                self.note(format!("The persona is now {name}. /system shows its prompt."));
                self.report(mistakes);
            }
            Err(problem) => {
                self.report(vec![problem]);
                self.return_to_composer(None);
            }
        }
    }

    /// Sets the persona. Its system prompt replaces one from `/system`, which would otherwise hide it.
    pub(super) fn take_persona(&mut self, persona: Option<Persona>) {
        self.persona.clone_from(&persona);
        let header = self.transcript.header_mut();
        let has_prompt = persona.as_ref().is_some_and(|persona| persona.settings.system.is_some());
        let replaced = header.settings.system.take_if(|_| has_prompt).filter(|text| !text.is_empty());
        header.persona = persona;
        self.save(None);
        if let Some(text) = replaced {
            self.note(format!("The persona replaces this system prompt: {text}"));
        }
    }

    /// The persona as the status line names it.
    pub(super) fn persona_label(&self) -> Option<String> {
        let header = self.transcript.header();
        let name = &header.persona.as_ref()?.name;
        Some(if header.settings.system.is_some() { format!("as {name} with /system") } else { format!("as {name}") })
    }
}
