//! Completes slash commands, their arguments and `@path`, in a list under the draft.

use sconce_session::settings::THINK_MODES;

use super::Chat;
use super::personas::NO_PERSONA;
use crate::Effect;
use crate::command::{self, COMMANDS, set_keys};

#[derive(Default)]
pub(super) struct Completion {
    /// Whether the list is hidden, which lasts until the draft is typed in again.
    pub dismissed: bool,
    /// The chosen candidate. It is unset until an arrow is pressed.
    pub chosen: Option<usize>,
    /// The names of the models. They are unset until they are asked for.
    pub models: Option<Vec<String>>,
    pub paths: Vec<String>,
    /// Each persona's name, and a line about it.
    pub personas: Vec<(String, String)>,
    /// The files that match a mention, and the text that they were found for.
    files: Vec<String>,
    files_for: Option<String>,
    /// Whether Tab came before the files that it should choose from.
    pub awaits_files: bool,
}

#[derive(Default)]
pub(super) struct Candidate {
    /// The whole draft that results if this candidate is taken. It is unset for a mention, whose label is its path.
    pub draft: Option<String>,
    pub label: String,
    /// The value that a setting has now.
    pub value: String,
    pub about: String,
}

impl Candidate {
    fn new(label: &str, about: &str) -> Self {
        Self { label: label.to_owned(), about: about.to_owned(), ..Self::default() }
    }
}

impl Chat {
    /// The command being typed, and what follows its space.
    fn command_line(&self) -> Option<(&str, Option<&str>)> {
        let line = self.composer.text().strip_prefix('/')?;
        let open = !self.completion.dismissed && self.composer.message().is_none() && !line.contains('\n');
        open.then(|| line.split_once(' ').map_or((line, None), |(name, rest)| (name, Some(rest))))
    }

    /// Opens the list again, and asks for the paths, models or personas that it will need.
    pub(super) fn draft_changed(&mut self) {
        (self.completion.dismissed, self.completion.chosen) = (false, None);
        match self.mention_at_cursor() {
            Some((_, path)) => return self.effects.push(Effect::FindFiles(path.to_owned())),
            None => (self.completion.files, self.completion.files_for) = (Vec::new(), None),
        }
        let Some((name, Some(argument))) = self.command_line() else { return };
        match name {
            "model" | "retry" if !is_path(argument) && self.completion.models.is_some() => {}
            "model" | "retry" if !is_path(argument) => {
                self.completion.models = Some(Vec::new());
                self.effects.push(Effect::ListModels(self.transcript.header().settings.clone()));
            }
            "model" | "retry" | "export" | "schema" => self.effects.push(Effect::ListPaths(argument.to_owned())),
            "attach" | "save" => {
                // One path may hold spaces, and so may a list of them.
                let starts = [Some(argument), argument.rsplit_once(' ').map(|(_, last)| last)];
                let starts: Vec<_> = starts.into_iter().flatten().map(|it| Effect::ListPaths(it.to_owned())).collect();
                self.completion.paths.clear();
                self.effects.extend(starts);
            }
            "persona" => self.effects.push(Effect::ListPersonas),
            _ => {}
        }
    }

    /// Takes the answer to `ListPaths`. Of the two for one draft, the first that finds anything holds.
    pub(super) fn paths_listed(&mut self, paths: Vec<String>) {
        let has_two = matches!(self.command_line(), Some(("attach" | "save", _)));
        if !has_two || self.completion.paths.is_empty() {
            self.completion.paths = paths;
        }
    }

    pub(super) fn files_found(&mut self, typed: String, files: Vec<String>) {
        if self.mention_at_cursor().is_some_and(|(_, path)| path == typed) {
            (self.completion.files, self.completion.files_for) = (files, Some(typed));
            if std::mem::take(&mut self.completion.awaits_files)
                && let Some(best) = self.completion.files.first().cloned()
            {
                self.complete_mention(&best);
            }
        }
    }

    /// Whether the cursor is in a mention whose files have not been found yet.
    pub(super) fn is_finding_files(&self) -> bool {
        self.mention_at_cursor().is_some_and(|(_, path)| self.completion.files_for.as_deref() != Some(path))
    }

    pub(super) fn candidates(&self) -> Vec<Candidate> {
        let listed = |words: &[String]| words.iter().map(|word| Candidate::new(word, "")).collect();
        if !self.completion.dismissed && self.mention_at_cursor().is_some() {
            return listed(&self.completion.files);
        }
        let Some((name, argument)) = self.command_line() else { return Vec::new() };
        let Some(argument) = argument else { return commands(name) };
        let bare = |words: &[&str]| words.iter().map(|word| Candidate::new(word, "")).collect();
        let choices: Vec<Candidate> = match name {
            "set" => {
                let key =
                    |(key, about)| Candidate { value: self.value_of(key), ..Candidate::new(&format!("{key} "), about) };
                set_keys().map(key).chain([Candidate::new("save", "Keep these settings for this model")]).collect()
            }
            "persona" => {
                let personas = self.completion.personas.iter().map(|(name, about)| Candidate::new(name, about));
                personas.chain([Candidate::new(NO_PERSONA, "No persona")]).collect()
            }
            "think" => bare(&THINK_MODES),
            "copy" => bare(&["code", "reasoning", "all"]),
            "compact" => bare(&["show", "edit", "undo"]),
            "theme" => bare(&self.themes.names().collect::<Vec<_>>()),
            "model" | "retry" if !is_path(argument) => listed(self.completion.models.as_deref().unwrap_or_default()),
            "model" | "retry" | "attach" | "export" | "save" | "schema" => listed(&self.completion.paths),
            _ => Vec::new(),
        };
        let wanted = argument.to_lowercase();
        let last_word = argument.rfind(' ').map_or(0, |space| space + 1);
        // The result is how much of the argument stays before the candidate.
        let kept = |label: &str| match name {
            "model" | "retry" => label.to_lowercase().contains(&wanted).then_some(0),
            _ if label.starts_with(argument) => Some(0),
            "attach" | "save" => label.starts_with(&argument[last_word..]).then_some(last_word),
            _ => None,
        };
        let finished = |candidate: Candidate| {
            let draft = format!("/{name} {}{}", &argument[..kept(&candidate.label)?], candidate.label);
            Some(Candidate { draft: Some(draft), ..candidate })
        };
        choices.into_iter().filter_map(finished).collect()
    }

    /// The candidate that Enter stands for: one that was chosen, or the first for half a command's name.
    pub(super) fn candidate_for_enter(&self) -> Option<usize> {
        let is_unfinished = matches!(self.command_line(), Some((name, None)) if command::find(name).is_none());
        self.completion.chosen.or(is_unfinished.then_some(0))
    }

    pub(super) fn complete(&mut self, candidate: &Candidate) {
        match &candidate.draft {
            Some(draft) => {
                self.composer.set(draft);
                self.draft_changed();
            }
            None => self.complete_mention(&candidate.label),
        }
    }
}

fn commands(typed: &str) -> Vec<Candidate> {
    let matching = COMMANDS.iter().filter(|spec| spec.name.starts_with(typed));
    let candidate = |spec: &command::CommandSpec| {
        let name = format!("/{}{}", spec.name, if spec.arguments.is_empty() { "" } else { " " });
        let label = format!("{name}{}", spec.arguments);
        Candidate { draft: Some(name), ..Candidate::new(&label, spec.about) }
    };
    matching.map(candidate).collect()
}

fn is_path(argument: &str) -> bool {
    argument.starts_with(['/', '.', '~'])
}
