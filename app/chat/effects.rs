//! Executes the effects that the chat screen asks for.

use std::io;

use sconce_engine::Control;
use sconce_protocol::Diagnostic;
use sconce_ui::{CodeFile, Effect, Input, PictureSource, Written};

use super::{EventLoop, clipboard, clipboard_picture, external_editor};
use crate::history::{Change, Job};
use crate::{attach, config, files, paths, personas, schema};

impl EventLoop {
    /// Executes the queued effects. It fails only if the terminal does.
    pub(super) fn execute_effects(&mut self) -> io::Result<()> {
        while let Some(effect) = self.effects.pop_front() {
            match self.execute(effect) {
                Ok(Some(answer)) => self.update(answer),
                Ok(None) => {}
                Err(Failure::Reported(diagnostic)) => self.update(Input::Problem(diagnostic)),
                Err(Failure::Terminal(error)) => return Err(error),
            }
        }
        Ok(())
    }

    /// Executes one effect, and returns its answer if that is there at once.
    fn execute(&mut self, effect: Effect) -> Result<Option<Input>, Failure> {
        match effect {
            Effect::Load { name, settings, download, if_same } => {
                self.work.load(&name, &settings, if_same.as_deref(), download)
            }
            Effect::Quantize { name, format, settings } => self.work.quantize(&name, &format, settings),
            Effect::FetchProjector { name, settings, download } => self.work.fetch_projector(name, settings, download),
            Effect::FetchCompiler { name, settings } => self.work.fetch_compiler(name, settings),
            Effect::FindSeeingModel => self.work.find_seeing_model(),
            Effect::MeasurePicture(picture, detail) => self.work.measure(picture, detail),
            Effect::Request(request) => self.work.request(request),
            Effect::ReadAhead(unsent) => self.work.read_ahead(*unsent),
            Effect::StopReadingAhead => self.work.stop_reading_ahead(),
            Effect::Cancel => {
                self.work.cancel();
                return Ok(self.tools.cancel());
            }
            Effect::AnswerNow => self.work.answer_now(),
            Effect::SaveCache(id) => self.work.save_cache(id),
            Effect::RestoreCache(id) => self.work.restore_cache(id),
            Effect::Serve(port) => self.work.serve(port)?,
            Effect::StopServing => self.work.stop_serving(),
            Effect::ListModels(settings) => self.work.list_models(&settings),
            Effect::ListQuantizations { of, settings } => self.work.list_quantizations(of, &settings),
            Effect::ForgetPath(path) => self.work.forget_model(path),
            Effect::RememberModel(name) => self.storage.run(Job::RememberModel(name)),
            Effect::SaveSettings { model, settings } => {
                let file = self.work.save_settings(&model, &settings)?.display().to_string();
                return Ok(Some(Input::SettingsSaved { model, settings: Box::new(settings), file }));
            }

            Effect::SwitchTool { name, is_on } => self.tools.toolbox.switch(&name, is_on),
            Effect::ReloadTools => self.tools.toolbox.reload(),
            Effect::MeasureTools(tools) => self.work.measure_tools(tools),
            Effect::PreviewCall(call) => self.tools.toolbox.preview(call),
            Effect::RunCall { call, room } => self.tools.run_once_saved(call, room, self.storage.sync()),
            Effect::ReadSchema(path) => {
                self.work.in_background(move || Input::Schema(path.clone(), schema::read(&paths::expand(&path))))
            }

            Effect::Save { before, header, turn } => self.storage.change(Change::Save { before, header, turn }),
            Effect::RemoveTurn { conversation, turn } => self.storage.change(Change::RemoveTurn { conversation, turn }),
            Effect::KeepDraft(text) => self.storage.keep_draft(text),
            Effect::KeepAttachments(attachments) => self.storage.keep_attachments(attachments),
            Effect::AwaitDisk => self.hold_frame(),
            Effect::Search(words) => self.storage.run(Job::Search(words)),
            Effect::Open { id, words } => self.storage.run(Job::Open { id, words }),
            Effect::Delete(id) => self.storage.run(Job::Delete(id)),
            Effect::Export(export) => self.storage.run(Job::Export(export)),
            Effect::SaveCode(file) => {
                let written = write(&file);
                return Ok(Some(Input::CodeSaved(file, written)));
            }

            Effect::ListPaths(start) => return Ok(Some(Input::Paths(attach::paths_starting(&start)))),
            Effect::FindFiles(typed) => {
                let index = self.file_index.clone();
                self.work.in_background(move || {
                    if typed.is_empty() {
                        index.forget();
                    }
                    Input::FilesFound { paths: index.matching(&typed), typed }
                });
            }
            Effect::CheckPath(typed) => {
                return Ok(Some(Input::PathChecked { is_file: attach::names_files(&typed), typed }));
            }
            Effect::CheckDrop(text) => return Ok(attach::names_pictures(&text).then_some(Input::PicturesDropped(text))),
            Effect::ReadPictures(source) => self.work.in_background(move || {
                let gathered = match &source {
                    PictureSource::Clipboard => clipboard_picture::read(),
                    PictureSource::Files(line) => attach::gather(&attach::split(line), &Control::default()),
                };
                Input::PicturesRead(source, gathered)
            }),
            Effect::Attach(line) => {
                self.work.cancellable(move |control| Input::Attached(attach::gather(&attach::split(&line), control)));
            }
            Effect::AttachMentions(paths) => self.work.cancellable(move |control| {
                let gather =
                    |path: String| (path.clone(), attach::exists(&path).then(|| attach::gather(&[path], control)));
                Input::Mentioned(paths.into_iter().map(gather).collect())
            }),
            Effect::RunCommand(command) => {
                self.work.cancellable(move |control| Input::Attached(attach::run_command(&command, control)));
            }
            Effect::Reread(files) => self.work.cancellable(move |control| {
                let readings: Vec<_> = files.iter().map(|file| attach::reread(file, control)).collect();
                Input::Reread(files.into_iter().zip(readings).collect())
            }),
            Effect::ListPersonas => {
                let folder = paths::personas_dir().display().to_string();
                return Ok(Some(Input::Personas { personas: personas::names(), folder }));
            }
            Effect::LoadPersona(name) => {
                let loaded = personas::load(&name).map(|(persona, mistakes)| (Box::new(persona), mistakes));
                return Ok(Some(Input::Persona(loaded)));
            }

            Effect::Copy(text) => {
                self.screen.copy(&text)?;
                self.work.in_background(move || Input::Flash(clipboard::copy(&text)));
            }
            Effect::EditDraft(draft) => self.edit_draft(&draft)?,
            Effect::SetMouse(on) => {
                self.screen.set_mouse(on)?;
                config::save_mouse(on)?;
            }
            Effect::SaveReadAhead(on) => config::save_read_ahead(on)?,
            Effect::SaveAutoCompact(on) => config::save_auto_compact(on)?,
            Effect::SaveTheme(name) => config::save_theme(&name)?,
            Effect::Redraw => self.screen.repaint()?,
            Effect::Suspend => self.wants_suspension = true,
            Effect::Exit(status) => _ = self.exit_status.get_or_insert(status),
        }
        Ok(None)
    }

    fn edit_draft(&mut self, draft: &str) -> io::Result<()> {
        self.screen.leave();
        let edited = external_editor::edit(draft, || self.storage.file_to_edit());
        // The terminal may have closed meanwhile, so the text is kept before the screen is taken again.
        for input in edited.text.map(Input::Edited).into_iter().chain(edited.mistake.map(Input::FlashError)) {
            self.update(input);
        }
        self.execute_effects()?;
        if let Some(file) = edited.file {
            self.storage.discard(file);
        }
        self.screen.enter()
    }
}

fn write(code: &CodeFile) -> Written {
    let path = paths::expand(&code.path);
    if path.is_file() && !code.overwrite {
        return Written::Exists;
    }
    files::replace(&path, &code.text)
        .map_or_else(|error| Written::Failed(files::write_failed(&path, error)), |()| Written::Done)
}

enum Failure {
    /// A problem that the chat shows before it goes on.
    Reported(Diagnostic),
    Terminal(io::Error),
}

impl From<Diagnostic> for Failure {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Reported(diagnostic)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Terminal(error)
    }
}
