use serde_json::Value;

use super::*;
use crate::toml_file;

/// Settings in which every row of the table has a value.
fn all_set() -> Settings {
    let mut settings = Settings::default();
    for setting in all() {
        let text = match setting.kind {
            Kind::Text(_) | Kind::Model(_) | Kind::Path(_) | Kind::Stop => "a \"text\"\n",
            Kind::Count { .. } | Kind::Sampler(_) => "1",
            Kind::Switch(_) => "off",
            Kind::Think | Kind::PictureDetail => "high",
            Kind::Device => "cpu",
        };
        setting.assign(&mut settings, Some(text)).unwrap();
    }
    settings
}

#[test]
fn every_field_has_a_row_and_is_inherited() {
    let json = serde_json::to_value(all_set()).unwrap();
    let fields = [&json, &json["sampling"]].into_iter().flat_map(|it| it.as_object().unwrap());
    let unset: Vec<_> = fields.filter(|(_, value)| **value == Value::Null).map(|(name, _)| name).collect();
    assert!(unset.is_empty(), "the table has no row for {unset:?}");
    assert_eq!(Settings::default().or(&all_set()), all_set());
}

#[test]
fn every_setting_comes_back_from_toml() {
    let mut document = toml_edit::DocumentMut::new();
    all_set().write_toml(document.as_table_mut()).unwrap();
    let mut read = Settings::default();
    let warnings = toml_file::read("models.toml", &document.to_string(), |table| read = Settings::read_toml(table));
    assert_eq!((read, warnings), (all_set(), vec![]));

    Settings::default().write_toml(document.as_table_mut()).unwrap();
    assert_eq!(document.to_string(), "");
}

#[test]
fn default_unsets_its_own_key_and_only_loading_keys_need_a_reload() {
    let mut reloading = Vec::new();
    for (key, _) in listed() {
        let changed = all_set().with(key, "default", &[]).unwrap();
        let unset: Vec<_> = all().filter(|setting| setting.show(&changed).is_none()).map(|it| it.name).collect();
        assert_eq!(unset, [key]);
        if !changed.loads_like(&all_set()) {
            reloading.push(key);
        }
    }
    assert_eq!(reloading, ["draft", "lora", "device", "threads", "context"]);
}

#[test]
fn a_bad_value_is_refused_with_what_would_do() {
    for (key, value, reason) in [
        ("device", "tpu", "device must be auto, cpu, cuda or metal, not tpu"),
        ("threads", "0", "threads must be from 1 to 1024, not 0"),
        ("top-k", "0.5", "top-k must be a whole number, not 0.5"),
        ("top-p", "2", "top-p must be from 0 to 1, not 2"),
        ("speculate", "yes", "speculate must be on or off, not yes"),
        ("mose", "on", "There is no setting mose. Did you mean mouse?"),
    ] {
        assert_eq!(Settings::default().with(key, value, &["mouse"]), Err(reason.to_owned()));
    }
}
