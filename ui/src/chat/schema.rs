//! Sets, shows and clears the JSON Schema that the answers obey.

use sconce_protocol::Diagnostic;
use sconce_session::Schema;

use super::{Chat, Job};
use crate::Effect;
use crate::transcript::Content;

impl Chat {
    pub(super) fn show_schema(&mut self) {
        match self.transcript.header().schema.clone() {
            Some(Schema { name, json }) => {
                let title = format!("Answers obey {name}, as it was when you set it. /schema off ends that.");
                self.transcript.push(Content::Json(title, json.to_string()));
            }
            None => self.note("There is no schema. /schema FILE makes every answer JSON that obeys a JSON Schema."),
        }
    }

    pub(super) fn read_schema(&mut self, path: String, typed: &str) {
        self.effects.push(Effect::ReadSchema(path.clone()));
        self.job = Some(Job::Schema { path, typed: typed.to_owned() });
    }

    pub(super) fn schema_read(&mut self, file: &str, read: Result<Schema, Diagnostic>) {
        let is_awaited = |job: &mut Job| matches!(job, Job::Schema { path, .. } if path == file);
        let Some(Job::Schema { typed, .. }) = self.job.take_if(is_awaited) else { return };
        match read {
            Ok(schema) => self.set_schema(Some(schema)),
            Err(problem) => {
                self.report(vec![problem]);
                // The queued messages were meant to be answered under the schema.
                self.return_to_composer(Some(&typed));
            }
        }
    }

    pub(super) fn set_schema(&mut self, schema: Option<Schema>) {
        self.note(match &schema {
            Some(schema) => format!("Answers are now JSON that obeys {}. /schema off ends that.", schema.name),
            None => "There is no schema now.".to_owned(),
        });
        self.transcript.header_mut().schema = schema;
        self.save(None);
    }
}
