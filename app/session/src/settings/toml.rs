//! Settings as the keys of an entry in `models.toml`.

use sconce_protocol::{ReasoningEffort, SamplerField, Sampling, check_stop};
use serde::de::DeserializeOwned;
use toml_edit::TableLike;

use super::{Kind, Setting, Settings, all, text, think_mode};
use crate::toml_file::{self, Table};

impl Settings {
    /// Reads the settings of `table`. A value that is not valid is reported there, and stays unset.
    pub fn read_toml(table: &mut Table) -> Self {
        let mut settings = Self::default();
        for setting in all() {
            setting.read_toml(table, &mut settings);
        }
        settings
    }

    /// Makes `table` say exactly these settings, and leaves its other keys alone.
    pub fn write_toml(&self, table: &mut dyn TableLike) -> Result<(), String> {
        for setting in all() {
            let key = if table.contains_key(setting.name) { setting.name } else { &setting.toml_key() };
            match setting.toml_literal(self) {
                Some(literal) => {
                    let value = literal.parse().map_err(|_| format!("{key} is too large for TOML"))?;
                    toml_file::set(table, key, value);
                }
                None => drop(table.remove(key)),
            }
        }
        Ok(())
    }
}

impl Setting {
    fn toml_key(&self) -> String {
        self.name.replace('-', "_")
    }

    fn read_toml(&self, table: &mut Table, settings: &mut Settings) {
        match self.kind {
            Kind::Text(field) | Kind::Model(field) | Kind::Path(field) => (field.set)(settings, self.lookup(table, Ok)),
            Kind::Count { field, least, most } => {
                (field.set)(settings, self.lookup(table, |value| between(value, least, most)));
            }
            Kind::Switch(field) => (field.set)(settings, self.lookup(table, switch)),
            Kind::Sampler(sampler) => match sampler.field {
                SamplerField::Real(field, ..) => {
                    *field(&mut settings.sampling) = self.lookup(table, |value| {
                        let mut alone = Sampling::default();
                        *field(&mut alone) = Some(value);
                        alone.check().map(|()| value)
                    });
                }
                SamplerField::Whole(field) => *field(&mut settings.sampling) = self.lookup(table, Ok),
            },
            Kind::Stop => settings.stop = self.lookup(table, stop),
            Kind::Think => {
                let (think, effort) = self.lookup(table, think).unzip();
                (settings.think, settings.reasoning_effort) = (think, effort.flatten());
            }
            Kind::PictureDetail => settings.picture_detail = self.lookup(table, Ok),
            Kind::Device => settings.device = self.lookup(table, Ok),
        }
    }

    /// Looks the setting up by its key, as `top_k`, and then by its flag, as `top-k`.
    fn lookup<T: DeserializeOwned, U>(&self, table: &mut Table, check: impl Fn(T) -> Result<U, String>) -> Option<U> {
        let key = self.toml_key();
        let value = table.checked(&key, &check);
        if key == self.name { value } else { value.or(table.checked(self.name, &check)) }
    }

    /// This setting's value in `settings` as TOML spells it, if it is set.
    fn toml_literal(&self, settings: &Settings) -> Option<String> {
        let quoted = || self.show(settings).map(|text| toml_edit::Value::from(text).to_string());
        match self.kind {
            Kind::Text(_) | Kind::Model(_) | Kind::Path(_) | Kind::PictureDetail | Kind::Device => quoted(),
            Kind::Count { .. } | Kind::Sampler(_) => self.show(settings),
            Kind::Switch(field) => (field.get)(settings).map(|on| on.to_string()),
            Kind::Stop => settings.stop.as_deref().map(escaped_list),
            Kind::Think if settings.effort_in_use().is_some() => quoted(),
            Kind::Think => settings.think.map(|on| on.to_string()),
        }
    }
}

/// Spells a list with JSON's escapes, which are valid TOML. They keep a line break on one line, where no editor turns
/// it into CRLF.
fn escaped_list(texts: &[String]) -> String {
    serde_json::json!(texts).to_string().replace('\x7f', "\\u007F")
}

/// Checks that a number in one of the user's files is from 1 to `most`.
pub fn count(value: usize, most: usize) -> Result<usize, String> {
    between(value, 1, most)
}

fn between(value: usize, least: usize, most: usize) -> Result<usize, String> {
    if (least..=most).contains(&value) {
        Ok(value)
    } else {
        Err(format!("it must be from {least} to {most}, not {value}"))
    }
}

fn switch(value: toml::Value) -> Result<bool, String> {
    value.as_bool().or_else(|| text::switch(value.as_str()?)).ok_or_else(|| "it must be true or false".into())
}

fn think(value: toml::Value) -> Result<(bool, Option<ReasoningEffort>), String> {
    let mode = value.as_bool().map(|on| (on, None)).or_else(|| think_mode(value.as_str()?));
    mode.ok_or_else(|| r#"it must be true, false, "low", "medium" or "high""#.into())
}

/// Reads one stop string, or a list of them.
fn stop(value: toml::Value) -> Result<Vec<String>, String> {
    let list = if value.is_array() { value } else { vec![value].into() };
    let stop: Vec<String> = list.try_into().map_err(|_| "it must be a text or a list of texts")?;
    check_stop(&stop).map(|()| stop)
}
