//! Settings as text: the values that flags and `/set` take, and that `/set` shows.

use std::str::FromStr;

use sconce_protocol::{Device, ReasoningEffort, SamplerField};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IntoDeserializer};

use super::{DEVICES, Kind, PICTURE_DETAILS, Setting, Settings, THINK_MODES, all};
use crate::did_you_mean;

/// The value with which `/set` unsets a key.
const DEFAULT: &str = "default";

/// The keys of `/set`, each with its description.
pub fn listed() -> impl Iterator<Item = (&'static str, &'static str)> {
    all().filter_map(|setting| Some((setting.name, setting.about?)))
}

/// Reads one of [`THINK_MODES`]: whether it turns reasoning on, and its effort.
pub fn think_mode(word: &str) -> Option<(bool, Option<ReasoningEffort>)> {
    match word {
        "on" | "off" => Some((word == "on", None)),
        _ => Some((true, Some(variant_named(word)?))),
    }
}

impl Settings {
    /// Returns these settings after `/set KEY VALUE`, or why that is not valid. `other_keys` are the caller's own keys
    /// of `/set`, which may be suggested for a misspelt one.
    pub fn with(&self, key: &str, value: &str, other_keys: &[&str]) -> Result<Self, String> {
        let Some(setting) = all().find(|setting| setting.name == key && setting.about.is_some()) else {
            let keys = listed().map(|(key, _)| key).chain(other_keys.iter().copied());
            return Err(format!("There is no setting {key}.{}", did_you_mean(key, keys, "")));
        };
        let mut changed = self.clone();
        match (setting.kind, value) {
            (_, DEFAULT) => setting.assign(&mut changed, None)?,
            (Kind::Stop, "off") => changed.stop = Some(Vec::new()),
            (Kind::Stop, _) if value.starts_with('"') => setting.assign(&mut changed, Some(&unquote_stop(value)?))?,
            _ => setting.assign(&mut changed, Some(value))?,
        }
        changed.check().map(|()| changed)
    }

    /// The value of the setting named `key` as text, if it is set.
    pub fn get(&self, key: &str) -> Option<String> {
        all().find(|setting| setting.name == key)?.show(self)
    }
}

impl Setting {
    /// Gives this setting the value that `text` spells, or unsets it. What [`Settings::check`] checks is left to that.
    pub fn assign(&self, settings: &mut Settings, text: Option<&str>) -> Result<(), String> {
        match self.kind {
            Kind::Text(field) | Kind::Model(field) | Kind::Path(field) => {
                (field.set)(settings, text.map(str::to_owned))
            }
            Kind::Count { field, least, most } => match self.number(text, "a whole number")? {
                Some(count) if !(least..=most).contains(&count) => {
                    return Err(format!("{} must be from {least} to {most}, not {count}", self.name));
                }
                count => (field.set)(settings, count),
            },
            Kind::Switch(field) => (field.set)(settings, self.parse(text, "on or off", switch)?),
            Kind::Sampler(sampler) => match sampler.field {
                SamplerField::Real(field, ..) => *field(&mut settings.sampling) = self.number(text, "a number")?,
                SamplerField::Whole(field) => *field(&mut settings.sampling) = self.number(text, "a whole number")?,
            },
            Kind::Stop => match text {
                Some(text) => settings.stop.get_or_insert_default().push(text.to_owned()),
                None => settings.stop = None,
            },
            Kind::Think => {
                let (think, effort) = self.parse(text, &one_of(&THINK_MODES), think_mode)?.unzip();
                (settings.think, settings.reasoning_effort) = (think, effort.flatten());
            }
            Kind::PictureDetail => {
                settings.picture_detail = self.parse(text, &one_of(&PICTURE_DETAILS), variant_named)?;
            }
            Kind::Device => settings.device = self.parse(text, &one_of(&DEVICES), variant_named::<Device>)?,
        }
        Ok(())
    }

    /// This setting's value in `settings` as text, if it is set.
    pub fn show(&self, settings: &Settings) -> Option<String> {
        let on_or_off = |on| if on { "on" } else { "off" }.to_owned();
        match self.kind {
            Kind::Text(field) | Kind::Model(field) | Kind::Path(field) => (field.get)(settings),
            Kind::Count { field, .. } => (field.get)(settings).map(|count| count.to_string()),
            Kind::Switch(field) => (field.get)(settings).map(on_or_off),
            Kind::Sampler(sampler) => sampler.show(&settings.sampling),
            Kind::Stop => settings.stop.iter().flatten().map(|text| format!("{text:?}")).reduce(|a, b| a + " " + &b),
            Kind::Think => settings.effort_in_use().map(|effort| effort.to_string()).or(settings.think.map(on_or_off)),
            Kind::PictureDetail => settings.picture_detail.map(|detail| detail.to_string()),
            Kind::Device => settings.device.map(|device| device.to_string()),
        }
    }

    fn number<T: FromStr>(&self, text: Option<&str>, expected: &str) -> Result<Option<T>, String> {
        self.parse(text, expected, |text| text.parse().ok())
    }

    fn parse<T>(&self, text: Option<&str>, expected: &str, read: fn(&str) -> Option<T>) -> Result<Option<T>, String> {
        text.map(|text| read(text).ok_or_else(|| format!("{} must be {expected}, not {text}", self.name))).transpose()
    }
}

pub(super) fn switch(word: &str) -> Option<bool> {
    matches!(word, "on" | "off").then(|| word == "on")
}

/// Reads a variant of one of the protocol's enums, by the name that it has in JSON.
fn variant_named<T: DeserializeOwned>(name: &str) -> Option<T> {
    T::deserialize(IntoDeserializer::<serde::de::value::Error>::into_deserializer(name)).ok()
}

/// Joins words as `a, b or c`.
fn one_of(words: &[&str]) -> String {
    words.split_last().map(|(last, others)| format!("{} or {last}", others.join(", "))).unwrap_or_default()
}

/// Reads a stop string in double quotes as TOML does, so that it can hold a line break or end in a space.
fn unquote_stop(value: &str) -> Result<String, String> {
    let text = toml::de::ValueDeserializer::parse(value).and_then(String::deserialize);
    text.map_err(|_| format!(r#"stop must be one text in quotes, such as "\n\n", not {value}"#))
}
