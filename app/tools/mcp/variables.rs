//! Expands `${VAR}` in an entry, in the spellings of Claude Code, Cursor and VS Code.

use std::env;
use std::path::{MAIN_SEPARATOR_STR, Path};

use super::link::Problem;
use super::secrets::Secrets;
use crate::paths;

pub struct Variables<'a> {
    pub working_folder: &'a Path,
    /// The entry's own `env`, which its other keys may use.
    pub own: Vec<(String, String)>,
    pub secrets: Secrets,
}

impl Variables<'_> {
    pub fn expand(&mut self, text: &str) -> Result<String, Problem> {
        let mut expanded = String::new();
        let mut rest = text;
        while let Some((before, inside)) = rest.split_once("${")
            && let Some((reference, after)) = inside.split_once('}')
        {
            expanded += before;
            expanded += &self.value(reference)?;
            rest = after;
        }
        Ok(expanded + rest)
    }

    /// Expands variables, and a leading `~` as a shell would have.
    pub fn expand_path(&mut self, text: &str) -> Result<String, Problem> {
        let text = self.expand(text)?;
        let is_in_home = text == "~" || text.starts_with("~/");
        Ok(if is_in_home { format!("{}{}", paths::home().display(), &text[1..]) } else { text })
    }

    fn value(&mut self, reference: &str) -> Result<String, Problem> {
        let (name, default) = reference.split_once(":-").map_or((reference, None), |(name, it)| (name, Some(it)));
        let name = match name {
            "workspaceFolder" => return Ok(self.working_folder.display().to_string()),
            "userHome" => return Ok(paths::home().display().to_string()),
            "pathSeparator" | "/" => return Ok(MAIN_SEPARATOR_STR.to_owned()),
            _ if name.starts_with("input:") => {
                let hint = "Put the value in an environment variable, and write ${NAME} in its place.";
                return Err(Problem::new(
                    format!("Its entry has ${{{name}}}, and sconce does not ask for inputs."),
                    hint,
                ));
            }
            _ => name.strip_prefix("env:").unwrap_or(name),
        };
        // Anything else belongs to a script among the arguments, such as a shell's `${1}`.
        if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        {
            return Ok(format!("${{{reference}}}"));
        }
        let own = self.own.iter().find(|(own, _)| own == name).map(|(_, value)| value.clone());
        let set = own.or_else(|| env::var(name).ok()).filter(|value| !value.is_empty() || default.is_none());
        let value = set.or(default.map(str::to_owned)).ok_or_else(|| {
            let hint = format!("Set it before sconce starts, or write ${{{name}:-DEFAULT}}.");
            Problem::new(format!("Its entry needs the environment variable {name}, which is not set."), hint)
        })?;
        self.secrets.find_in(name, &value);
        Ok(value)
    }
}
