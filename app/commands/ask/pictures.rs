//! The pictures of `ask`: whether the model can see them, and what it is given of each.

use sconce_engine::picture;
use sconce_protocol::{Code, Diagnostic, Message, Outcome, PictureDetail, Request, Role, Vision};
use sconce_session::format::{blindness, listed};
use sconce_session::{Attachment, NamedPicture, ReplyRequest, Turn};
use serde_json::json;

use crate::attach;
use crate::commands::CommandError;
use crate::commands::runner::Runner;
use crate::models::{Model, Source};

/// The pictures of `--messages`, as attachments that are named by their places.
pub fn of_messages(messages: &[Message]) -> Result<Vec<Attachment>, Diagnostic> {
    let mut pictures = Vec::new();
    for (number, message) in (1..).zip(messages) {
        for (index, placed) in (1..).zip(&message.pictures) {
            let header = picture::probe(placed.picture.bytes())?;
            let picture = Some(attach::attached_picture((placed.picture.clone(), header)));
            pictures.push(Attachment {
                name: NamedPicture::name_by_place(index, number),
                picture,
                ..Attachment::default()
            });
        }
    }
    Ok(pictures)
}

/// Whether the reply is to be about a picture: one that comes with the question, or after the last reply in `messages`.
pub fn any_is_new(messages: &[Message], question: Option<&Turn>) -> bool {
    let mut unanswered = messages.iter().rev().take_while(|message| message.role != Role::Assistant);
    unanswered.any(|message| !message.pictures.is_empty()) || question.is_some_and(|turn| turn.pictures().count() > 0)
}

/// Refuses a new picture that the model cannot see, and warns of the earlier ones that are left out.
pub async fn fit(
    runner: &mut Runner<'_>,
    model: &Model,
    vision: &Vision,
    request: &mut ReplyRequest,
    has_new: bool,
) -> Result<(), CommandError> {
    let (lost, unseen): (Vec<_>, Vec<_>) = request.leave_out_unseen(vision).into_iter().partition(|it| it.is_lost);
    let [lost, unseen] = [lost, unseen].map(|pictures| Vec::from_iter(pictures.into_iter().map(|it| it.name)));
    if !lost.is_empty() {
        let message = "The saved copy is missing or damaged, so the model is only told that a picture was there.";
        runner.console.report(Diagnostic::new(Code::PictureUnseen, listed(&lost), message, "Attach it again."));
    }
    let Some(cause) = blindness(model.label(), vision).filter(|_| !unseen.is_empty()) else { return Ok(()) };
    let hint = remedy(runner, model, vision).await?;
    if has_new {
        return Err(Diagnostic::new(Code::VisionUnavailable, &model.name, cause + " Nothing was sent.", hint).into());
    }
    let message = format!("{cause} It is only told that a picture was there.");
    runner.console.report(Diagnostic::new(Code::PictureUnseen, listed(&unseen), message, hint));
    Ok(())
}

async fn remedy(runner: &mut Runner<'_>, model: &Model, vision: &Vision) -> Result<String, CommandError> {
    let own = match (vision, &model.source) {
        (Vision::NeedsProjector, Source::Hub(_)) => {
            return Ok(format!("Download that file with `sconce pull {} --projector`.", model.name));
        }
        (Vision::NeedsProjector, _) => "Put that file beside the model, or name it as projector in models.toml. ",
        _ => "",
    };
    let catalogue = runner.catalogue.clone();
    Ok(match runner.blocking(move |_, _| Ok(catalogue.model_that_sees())).await? {
        Some(other) if other.is_here => format!("{own}{0} can see: ask it with `-m {0}`.", other.name),
        Some(other) => format!("{own}{0} can see: download it with `sconce pull {0} --projector`.", other.name),
        None => format!("{own}Choose a model that can see."),
    })
}

/// Has the loaded model say what it is given of each picture among `files`. A server does not say.
pub async fn measure(
    runner: &mut Runner<'_>,
    files: &mut [Attachment],
    detail: PictureDetail,
) -> Result<(), CommandError> {
    let attached: Vec<_> = files.iter_mut().filter_map(|file| file.picture.as_mut()).collect();
    if attached.is_empty() {
        return Ok(());
    }
    let pictures = attached.iter().filter_map(|picture| picture.file().cloned()).collect();
    let handle = runner.worker.send(Request::MeasurePictures { pictures, detail });
    match runner.outcome(&handle).await? {
        Outcome::MeasuredPictures { sizes } => {
            for (picture, size) in attached.into_iter().zip(sizes) {
                picture.seen = Some(size);
            }
        }
        Outcome::Cancelled => {}
        other => return Err(other.into()),
    }
    Ok(())
}

/// Names the pictures of `--messages` on standard error, and puts them in the JSON with those among `files`.
pub fn report(runner: &mut Runner<'_>, of_messages: &[Attachment], files: &[Attachment]) {
    for file in of_messages {
        runner.console.tell(&format!("Read {} ({})", file.name, describe(file)));
    }
    let entry = |file: &Attachment| {
        let it = file.picture.as_ref()?;
        Some(json!({"name": file.name, "format": it.format, "width": it.width, "height": it.height, "seen": it.seen}))
    };
    let entries: Vec<_> = of_messages.iter().chain(files).filter_map(entry).collect();
    if !entries.is_empty() {
        runner.console.record(json!({"pictures": entries}));
    }
}

/// A picture's format and size, as `PNG, 1920×1080 seen as 512×288 · 67 tokens`.
pub fn describe(file: &Attachment) -> String {
    file.picture.as_ref().map(|picture| format!("{}, {}", picture.format, picture.size())).unwrap_or_default()
}
