//! What the loaded model sees of pictures: their sizes and tokens, or else why it sees nothing and what would.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use sconce_protocol::{Diagnostic, PictureDetail, PictureSize, Vision};
use sconce_session::{Attachment, Digest, Id, NamedPicture, ReplyRequest, View};

use super::focus::{Focus, Question};
use super::loading::Load;
use super::{Chat, Flash, Job};
use crate::Effect;
use crate::format::{blindness, listed, plural, short_name};

/// What the loaded model has said of the pictures on screen.
#[derive(Default)]
pub(super) struct Measures {
    detail: PictureDetail,
    /// Each picture that the model was asked about. It has no size until the answer comes, or if there is none.
    sizes: HashMap<Digest, Option<PictureSize>>,
    /// The conversation and its last turn when its pictures were last gone through.
    visited: Option<(Id, Option<Id>)>,
}

pub(super) fn has_pictures(files: &[Attachment]) -> bool {
    files.iter().any(|file| file.picture.is_some())
}

impl Chat {
    /// Whether a model is loaded that cannot be shown a picture as it is.
    pub(super) fn is_blind(&self) -> bool {
        self.model.as_ref().is_some_and(|model| !matches!(model.report.vision, Vision::Ready { .. }))
    }

    /// Takes the pictures that the model cannot be shown out of a request, and returns them. The transcript marks them.
    pub(super) fn leave_out_unseen(&self, request: &mut ReplyRequest) -> Vec<NamedPicture> {
        self.model.as_ref().map(|model| request.leave_out_unseen(&model.report.vision)).unwrap_or_default()
    }

    /// Has the model measure the pictures of the draft and the transcript that it has not measured at this detail.
    pub(super) fn measure_pictures(&mut self) {
        if self.model.is_none() || matches!(self.job, Some(Job::Load(_))) {
            return;
        }
        let detail = self.settings().picture_detail.unwrap_or_default();
        if detail != self.measures.detail {
            self.measures = Measures { detail, ..Measures::default() };
        }
        let (header, can_measure) = (self.transcript.header(), self.has_local_model() && !self.is_blind());
        let place = Some((header.id, header.head));
        let has_moved = std::mem::replace(&mut self.measures.visited, place) != place;
        let turns = self.transcript.conversation().backwards().take(if has_moved { usize::MAX } else { 0 });
        let files = self.attachments.iter().chain(turns.flat_map(|turn| &turn.attachments));
        for picture in files.filter(|_| can_measure).filter_map(|file| file.picture.as_ref()?.file()) {
            if let Entry::Vacant(entry) = self.measures.sizes.entry(Digest(picture.digest())) {
                entry.insert(None);
                self.effects.push(Effect::MeasurePicture(picture.clone(), detail));
            }
        }
        self.show_measures(has_moved);
    }

    /// Puts the sizes on the chips of the draft, and of the transcript too if `everywhere`.
    fn show_measures(&mut self, everywhere: bool) {
        let size_of = |digest| self.measures.sizes.get(&digest).copied().flatten();
        let update = |files: &mut [Attachment]| {
            for picture in files.iter_mut().filter_map(|file| file.picture.as_mut()) {
                picture.seen = size_of(picture.digest());
            }
        };
        update(&mut self.attachments);
        if everywhere {
            let turns = self.transcript.conversation().backwards();
            let stale = turns.filter(|turn| turn.pictures().any(|it| it.seen != size_of(it.digest())));
            for id in stale.map(|turn| turn.id).collect::<Vec<_>>() {
                self.transcript.change_turn(id, |turn| update(&mut turn.attachments));
            }
        }
    }

    /// Takes a picture's size. Answers come in the order of their questions, so one for an earlier model or detail is
    /// soon replaced.
    pub(super) fn picture_measured(&mut self, digest: Digest, size: Result<PictureSize, Diagnostic>) {
        let Some(known) = self.measures.sizes.get_mut(&digest) else { return };
        *known = size.as_ref().ok().copied();
        self.show_measures(true);
        let mut pictures = self.attachments.iter().filter_map(|file| Some((&file.name, file.picture.as_ref()?)));
        // The next reply reports what is wrong with a picture that has been sent.
        let Some((name, _)) = pictures.clone().find(|(_, picture)| picture.digest() == digest) else { return };
        if let Err(mut diagnostic) = size {
            diagnostic.subject.clone_from(name);
            return self.report(vec![diagnostic]);
        }
        // The card of an `/attach` has the warning already.
        if !matches!(self.job, Some(Job::Count(_)))
            && pictures.all(|(_, picture)| picture.seen.is_some())
            && let Some(warning) = self.crowding()
        {
            self.note(warning);
        }
    }

    /// Forgets the last model's sizes, and says which pictures the new one does not see.
    pub(super) fn see_with_new_model(&mut self) {
        self.measures = Measures::default();
        let blind = self.model.as_ref().filter(|_| self.is_blind());
        self.transcript.set_blind_model(blind.map(|model| model.info.label.clone()));
        self.note_unseen_pictures();
    }

    pub(super) fn note_unseen_pictures(&mut self) {
        let Some(problem) = self.blindness() else { return };
        let path = self.transcript.conversation().path();
        let covered = View::covered(&path);
        let in_view = path.iter().enumerate().filter(|(index, turn)| *index >= covered || turn.pinned);
        let pictures = in_view.flat_map(|(_, turn)| &turn.attachments).filter(|file| file.picture.is_some());
        let names: Vec<String> = pictures.map(|file| short_name(file).to_owned()).collect();
        if !names.is_empty() {
            let (number, names) = (plural(names.len(), "picture"), listed(&names));
            self.note(format!("{problem} It does not see {number} of this conversation: {names}."));
        }
    }

    /// Says why the loaded model cannot see, if it cannot.
    pub(super) fn blindness(&self) -> Option<String> {
        let model = self.model.as_ref()?;
        blindness(&model.info.label, &model.report.vision)
    }

    /// The load that would get the model its `mmproj` file, if it lacks only that to see.
    pub(super) fn projector_load(&self) -> Option<Load> {
        let model = self.model.as_ref().filter(|model| model.report.vision == Vision::NeedsProjector)?;
        Some(Load::for_projector(model.info.clone(), self.transcript.header().settings.clone()))
    }

    /// Holds a message back while the user is offered a way to have its pictures seen.
    pub(super) fn hold_for_vision(&mut self, typed: &str) {
        self.queue.push_front(typed.to_owned());
        match self.projector_load() {
            Some(load) => self.load(load),
            None => self.find_seeing_model(),
        }
    }

    pub(super) fn find_seeing_model(&mut self) {
        self.effects.push(Effect::FindSeeingModel);
        self.job = Some(Job::FindSeeingModel);
    }

    pub(super) fn seeing_model_found(&mut self, name: Option<String>) {
        if self.job.take_if(|job| matches!(job, Job::FindSeeingModel)).is_none() || self.is_stopping {
            return;
        }
        let problem = self.blindness().unwrap_or_default();
        match name {
            Some(name) => self.focus = Focus::Ask(Question::Switch { problem, name }),
            None => {
                self.return_to_composer(None);
                self.flash = Some(Flash::Error(format!("Not sent: {problem} /model marks the models that can.")));
            }
        }
    }

    pub(super) fn answer_switch(&mut self, name: String, accepted: bool) {
        if accepted {
            self.load(Load::new(name, self.transcript.header().settings.clone()));
        } else {
            self.return_to_composer(None);
        }
    }
}
