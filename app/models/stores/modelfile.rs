//! What an Ollama Modelfile says about a model's replies. Each part of it is applied or named.

use std::path::PathBuf;

use sconce_protocol::{Code, Diagnostic, SamplerSetting, check_stop};
use sconce_session::Settings;
use sconce_session::settings::{MAX_TOKENS, count};
use serde_json::{Value, json};

/// How many tokens Ollama's penalties see, unless `repeat_last_n` is set.
const PENALTY_WINDOW: u64 = 64;
/// Parameters for the machine that Ollama runs on. They change no reply.
const MACHINE_PARAMETERS: [&str; 11] = [
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "num_gqa",
    "use_mmap",
    "use_mlock",
    "low_vram",
    "f16_kv",
    "numa",
    "draft_num_predict",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Modelfile {
    pub settings: Settings,
    /// The name of the model's chat format in Ollama's own code.
    pub renderer: Option<String>,
    /// The blob of the model's `projector` layer, which is its `mmproj` file.
    pub projector: Option<PathBuf>,
    /// The diagnostics about the parts that are not applied.
    pub notices: Vec<Diagnostic>,
}

impl Modelfile {
    /// Reads a Modelfile. `layer` returns the text of one of the model's layers, by the last word of its media type.
    pub fn read(layer: impl Fn(&str) -> Option<String>) -> Self {
        let mut file = Self::default();
        file.settings.system = layer("system");
        match layer("params").map(|text| serde_json::from_str(&text)) {
            Some(Ok(Value::Object(parameters))) => {
                for (key, value) in &parameters {
                    if let Err(reason) = file.apply(key, value) {
                        file.invalid(key, &format!("The Modelfile's {key} is ignored: {reason}."));
                    }
                }
                file.settle_penalties(parameters.get("repeat_last_n") == Some(&json!(0)));
            }
            Some(_) => file.invalid("PARAMETER", "The Modelfile's parameters are ignored: they are not a JSON object."),
            None => {}
        }
        // Ollama writes this template for a model that has none.
        if layer("template").is_some_and(|text| text.trim() != "{{ .Prompt }}") {
            let message = "The Modelfile's Go template is not read. The chat template comes from the GGUF.";
            file.notices.push(Diagnostic::new(Code::DefaultUnused, "TEMPLATE", message, ""));
        }
        if layer("messages").is_some() {
            let message = "The Modelfile's example messages are not sent to the model.";
            let hint = "Put them in the system prompt, or give them to `sconce ask --messages`.";
            file.notices.push(Diagnostic::new(Code::SettingIgnored, "MESSAGE", message, hint));
        }
        file
    }

    fn apply(&mut self, key: &str, value: &Value) -> Result<(), String> {
        let settings = &mut self.settings;
        let number = value.as_f64();
        let tokens = || count(value.as_u64().ok_or("it must be a whole number")? as usize, MAX_TOKENS);
        match (key, SamplerSetting::named(if key == "repeat_last_n" { "penalty-window" } else { key })) {
            // A negative value means no limit, or a random seed.
            ("seed" | "num_predict", _) if number.is_some_and(|it| it < 0.0) => {}
            ("top_k" | "repeat_last_n", Some(setting)) if number.is_some_and(|it| it < 0.0) => {
                settings.sampling = setting.with(&settings.sampling, Some("0"))?;
            }
            (_, Some(setting)) => settings.sampling = setting.with(&settings.sampling, Some(&value.to_string()))?,
            ("num_ctx", _) => settings.context = Some(tokens()?),
            ("num_predict", _) => settings.max_tokens = Some(tokens()?),
            ("stop", _) => {
                let stop: Vec<_> = serde_json::from_value(value.clone()).map_err(|_| "it must be a list of texts")?;
                settings.stop = Some(check_stop(&stop).map(|()| stop)?);
            }
            ("num_keep", _) => {
                let message =
                    "The Modelfile's num_keep is not used. A full context loses its oldest exchanges instead.";
                self.notices.push(Diagnostic::new(Code::DefaultUnused, key, message, ""));
            }
            ("typical_p" | "tfs_z", _) if number == Some(1.0) => {}
            ("mirostat", _) if number == Some(0.0) => {}
            ("mirostat_tau" | "mirostat_eta", _) => {}
            _ if MACHINE_PARAMETERS.contains(&key) => {}
            _ => {
                let message = format!("The Modelfile sets {key}, which sconce does not apply.");
                let hint = "Replies may differ from Ollama's. `sconce inspect` shows what applies.";
                self.notices.push(Diagnostic::new(Code::SettingIgnored, key, message, hint));
            }
        }
        Ok(())
    }

    /// Gives the penalties Ollama's meaning: its default window, and no penalties at all for a window of 0.
    fn settle_penalties(&mut self, switched_off: bool) {
        let sampling = &mut self.settings.sampling;
        let penalties = [
            (&mut sampling.repeat_penalty, 1.0),
            (&mut sampling.presence_penalty, 0.0),
            (&mut sampling.frequency_penalty, 0.0),
        ];
        for (penalty, neutral) in penalties {
            if switched_off {
                *penalty = Some(neutral);
            } else if penalty.is_some_and(|it| it != neutral) {
                sampling.penalty_window.get_or_insert(PENALTY_WINDOW);
            }
        }
    }

    fn invalid(&mut self, subject: &str, message: &str) {
        let hint = "Set the value that you want in models.toml.";
        self.notices.push(Diagnostic::new(Code::SettingsInvalid, subject, message, hint));
    }
}
