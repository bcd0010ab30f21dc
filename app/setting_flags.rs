//! Makes a command-line flag of each row in the table of settings.

use std::marker::PhantomData;

use clap::builder::RangedU64ValueParser;
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueHint, value_parser};
use sconce_protocol::SamplerField;
use sconce_session::Settings;
use sconce_session::settings::{self, DEVICES, Kind, PICTURE_DETAILS, Phase, SWITCH, Setting, THINK_MODES};

const SAMPLING_HEADING: &str = "Sampling (`sconce inspect MODEL` shows the defaults)";

/// The flags of the settings of one [`Phase`], to be flattened into a command's arguments.
pub struct SettingFlags<P> {
    pub values: Settings,
    phase: PhantomData<P>,
}

/// A [`Phase`] as a type, since clap asks a type for its flags before there is any value.
pub trait PhaseMarker {
    const PHASE: Phase;
}

pub struct ForLoad;
pub struct ForReply;

impl PhaseMarker for ForLoad {
    const PHASE: Phase = Phase::Load;
}

impl PhaseMarker for ForReply {
    const PHASE: Phase = Phase::Reply;
}

fn rows(phase: Phase) -> impl Iterator<Item = Setting> {
    settings::all().filter(move |setting| setting.phase == phase)
}

impl<P: PhaseMarker> Args for SettingFlags<P> {
    fn augment_args(command: Command) -> Command {
        command.args(rows(P::PHASE).map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<P: PhaseMarker> FromArgMatches for SettingFlags<P> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self { values: Settings::default(), phase: PhantomData };
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for setting in rows(P::PHASE) {
            for text in matches.get_raw(setting.name).into_iter().flatten() {
                let assigned = setting.assign(&mut self.values, Some(&text.to_string_lossy()));
                assigned.map_err(|problem| clap::Error::raw(ErrorKind::InvalidValue, format!("--{problem}")))?;
            }
        }
        Ok(())
    }
}

/// Describes a setting to clap, which then words the errors and completes the values.
fn flag(setting: Setting) -> Arg {
    let flag = Arg::new(setting.name).long(setting.name).help(setting.help);
    match setting.kind {
        Kind::Text(_) => flag.value_name("TEXT").allow_hyphen_values(true),
        Kind::Model(_) => flag.value_name("MODEL"),
        Kind::Path(_) => flag.value_name("PATH").value_hint(ValueHint::AnyPath),
        Kind::Stop => flag.value_name("TEXT").allow_hyphen_values(true).action(ArgAction::Append),
        Kind::Count { least, most, .. } => flag.value_name("N").value_parser(between(least, most)),
        Kind::Switch(_) => flag.value_name("SWITCH").value_parser(SWITCH),
        Kind::Think => flag.value_name("THINK").value_parser(THINK_MODES),
        Kind::PictureDetail => flag.value_name("DETAIL").value_parser(PICTURE_DETAILS),
        Kind::Device => flag.value_name("DEVICE").value_parser(DEVICES),
        Kind::Sampler(sampler) => match sampler.field {
            SamplerField::Real(..) => flag.value_name("X").value_parser(value_parser!(f32)),
            SamplerField::Whole(_) => flag.value_name("N").value_parser(value_parser!(u64)),
        }
        .help_heading(SAMPLING_HEADING),
    }
}

pub fn between(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}
