//! The inputs of the chat screen, and the effects that it asks for.

use std::time::Duration;

use sconce_protocol::{Diagnostic, Event, Picture, PictureDetail, PictureSize, Request, Tool, ToolCall, UnsentMessage};
use sconce_session::{
    Attachment, CallPreview, CallResult, CompilerOffer, Digest, Export, Gathered, Header, HistoryEvent, Id, ModelEntry,
    ModelInfo, Persona, SavedConversation, Schema, Settings, ToolServer, Turn,
};

use crate::{ColorDepth, HighlightResult, Keymap, Themes};

/// A point in time, as the time since 1970.
pub type Time = Duration;

/// All that the chat needs for its first frame.
#[derive(Debug, Default)]
pub struct Startup {
    pub opening: Opening,
    /// The settings from the command line.
    pub settings: Settings,
    pub themes: Themes,
    pub theme: Option<String>,
    pub color_depth: ColorDepth,
    pub light_terminal: bool,
    pub mouse: bool,
    /// Whether room is left for the thumbnails of pictures.
    pub thumbnails: bool,
    /// Whether the model reads the next prompt while it is being written.
    pub read_ahead: bool,
    /// Whether old turns are summarized before they would be dropped.
    pub auto_compact: bool,
    pub keymap: Keymap,
    /// The persona of new conversations.
    pub persona: Option<Persona>,
    /// Whether `persona` also takes the place of the opening conversation's own.
    pub replaces_persona: bool,
    /// Earlier prompts, oldest first, each with its conversation.
    pub prompts: Vec<(Id, String)>,
    /// The draft that was left unsent last time.
    pub draft: String,
    pub attachments: Vec<Attachment>,
    /// The path of `mcp.json`. If it is set, a reply waits for the first `Input::ToolServers`.
    pub tools_file: Option<String>,
    /// What went wrong while starting.
    pub diagnostics: Vec<Diagnostic>,
    /// The first id for conversations and turns: a random number with room above it.
    pub first_id: Id,
}

#[derive(Debug, Default)]
pub enum Opening {
    #[default]
    Picker,
    Model(String),
    /// A saved conversation. `model`, if set, takes the place of the conversation's own.
    Conversation {
        saved: Box<SavedConversation>,
        model: Option<String>,
    },
}

#[derive(Debug)]
pub enum Input {
    Terminal(crossterm::event::Event),
    /// The terminal has reported whether its background is light.
    Background {
        light: bool,
    },
    /// The terminal tells Shift+Enter from Enter.
    ShiftEnterWorks,
    /// The time of [`Chat::wake_after`](crate::Chat::wake_after) has passed.
    Tick,
    /// An event of the running `Load` or `Request`.
    Work(Event),
    /// An event of the last `ReadAhead`, or a diagnostic of one that was stopped.
    ReadAhead(Event),
    /// What the name of a `Load` stands for. It comes before the load's events.
    Resolved(Box<ModelInfo>),
    /// The answer to `SaveSettings`.
    SettingsSaved {
        model: String,
        settings: Box<Settings>,
        file: String,
    },
    /// The end of a `Load` that would have to download this model.
    Offer(Box<ModelEntry>),
    /// The running `Load` lacks only this download to use the GPU.
    CompilerOffer(CompilerOffer),
    /// How often the reply that is ending had to wait for the disk.
    PageFaults(u64),
    Models {
        entries: Vec<ModelEntry>,
        free_bytes: Option<u64>,
    },
    /// One entry of `Models`, once its headers have been read.
    Examined(Box<ModelEntry>),
    Quantizations {
        of: String,
        found: Result<Vec<ModelEntry>, Diagnostic>,
    },
    Highlighted(HighlightResult),
    Paths(Vec<String>),
    /// An answer to `Search`, `Open`, `Delete` or `Export`, or other news from the history.
    History(HistoryEvent),
    /// The answer to `Attach` or `RunCommand`.
    Attached(Result<Gathered, String>),
    /// Each path of `AttachMentions` with what it names, which is `None` if there is no such file.
    Mentioned(Vec<(String, Option<Result<Gathered, String>>)>),
    /// The answer to `FindFiles`, best match first.
    FilesFound {
        typed: String,
        paths: Vec<String>,
    },
    /// Each attachment of `Reread` as it was, and as it is now or the reason why it is gone.
    Reread(Vec<(Attachment, Result<Attachment, String>)>),
    /// The answer to `ListPersonas`: each name with a line about it. It comes at once, as do the next two.
    Personas {
        personas: Vec<(String, String)>,
        folder: String,
    },
    /// The answer to `LoadPersona`, with the mistakes in its file.
    Persona(Result<(Box<Persona>, Vec<Diagnostic>), Diagnostic>),
    CodeSaved(CodeFile, Written),
    /// The answer to `CheckPath`, which comes at once.
    PathChecked {
        typed: String,
        is_file: bool,
    },
    /// The answer to `CheckDrop`, which comes at once, and only if the paste names pictures.
    PicturesDropped(String),
    /// The answer to `ReadPictures`.
    PicturesRead(PictureSource, Result<Gathered, String>),
    /// The answer to `MeasurePicture`.
    PictureMeasured(Digest, Result<PictureSize, Diagnostic>),
    /// The answer to `FindSeeingModel`: a name as `/model` takes it.
    SeeingModel(Option<String>),
    /// Every server and built-in group of tools, as it is now.
    ToolServers(Vec<ToolServer>),
    /// The answer to `MeasureTools`: each tool's name and tokens, and the tokens that come with any tool.
    ToolsMeasured {
        tokens: Vec<(String, usize)>,
        overhead: usize,
    },
    /// The answer to `PreviewCall`. A call that cannot run has its result at once.
    CallPreviewed(ToolCall, Result<CallPreview, CallResult>),
    /// The answer to `RunCall`, which also comes after `Cancel`.
    CallEnded(CallResult, Vec<Diagnostic>),
    /// The answer to `ReadSchema` for this path.
    Schema(String, Result<Schema, Diagnostic>),
    Server(ServerNews),
    /// The draft, back from the external editor.
    Edited(String),
    /// A note for the transcript.
    Note(String),
    Problem(Diagnostic),
    /// A message that is shown until the next key.
    Flash(String),
    /// A message like `Flash`, for something that did not work.
    FlashError(String),
}

/// What the server of `/serve` has to tell.
#[derive(Debug)]
pub enum ServerNews {
    Started(std::net::SocketAddr),
    /// So many of its clients' requests are running or waiting.
    Requests(usize),
    Diagnostic(Diagnostic),
}

impl From<HistoryEvent> for Input {
    fn from(event: HistoryEvent) -> Self {
        Self::History(event)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Loads a model. It ends in `Offer`, or in `Work` with `Finished`.
    Load {
        name: String,
        settings: Settings,
        download: bool,
        /// A model's full name, and the settings to use instead if `name` resolves to that model.
        if_same: Option<Box<(String, Settings)>>,
    },
    /// Writes a quantized copy of a model, in the format of one of its `ModelEntry::copies`, and goes on as a `Load` of
    /// the copy.
    Quantize {
        name: String,
        format: String,
        settings: Settings,
    },
    /// Gets the `mmproj` file of the loaded model, and goes on as a `Load` of that model. Without `download`, it ends in
    /// `Offer`.
    FetchProjector {
        name: String,
        settings: Settings,
        download: bool,
    },
    /// Downloads what `CompilerOffer` has offered, and goes on as a `Load` of this model.
    FetchCompiler {
        name: String,
        settings: Settings,
    },
    /// Finds a model that can see pictures.
    FindSeeingModel,
    /// Asks what the loaded model would be given of a picture. The chat does not wait for the answer.
    MeasurePicture(Picture, PictureDetail),
    /// Runs a request. It ends in `Work` with `Finished`. The chat runs one load or request at a time.
    Request(Request),
    /// Has the model read a prompt that is still being written. The chat does not wait for it, and stops it before
    /// anything else needs the model.
    ReadAhead(Box<UnsentMessage>),
    StopReadingAhead,
    Cancel,
    AnswerNow,
    /// Switches a server, a built-in group or one tool.
    SwitchTool {
        name: String,
        is_on: bool,
    },
    /// Reads `mcp.json` again, and restarts the servers that have changed or failed.
    ReloadTools,
    /// Asks what these tools cost in the loaded model's prompt. The chat does not wait for the answer.
    MeasureTools(Vec<Tool>),
    PreviewCall(ToolCall),
    /// Runs a call once all earlier `Save`s would outlast a kill. `room` is the most bytes that its result should have.
    RunCall {
        call: ToolCall,
        room: Option<usize>,
    },
    ReadSchema(String),
    /// Saves the KV cache of this conversation. It needs no answer, and nor does `RestoreCache`.
    SaveCache(Id),
    RestoreCache(Id),
    /// Shares the loaded model with other programs, on this port or the one in `config.toml`.
    Serve(Option<u16>),
    StopServing,
    /// Remembers this model for the next start.
    RememberModel(String),
    ListModels(Settings),
    /// Takes a remembered path off the list of models.
    ForgetPath(String),
    ListQuantizations {
        of: String,
        settings: Settings,
    },
    /// Lists the paths that start with this text.
    ListPaths(String),
    /// Saves the header, and perhaps a turn. `before` is the header as it was last saved or read, which tells what has
    /// changed.
    Save {
        before: Box<Header>,
        header: Box<Header>,
        turn: Option<Box<Turn>>,
    },
    /// Keeps all the text that is queued or in the composer, for the next start.
    KeepDraft(String),
    KeepAttachments(Vec<Attachment>),
    /// Holds back the next frame, which shows something as sent or queued, until that would outlast a kill.
    AwaitDisk,
    RemoveTurn {
        conversation: Id,
        turn: Id,
    },
    Search(String),
    /// Opens a saved conversation. `words` are the search that found it, and come back with it.
    Open {
        id: Id,
        words: String,
    },
    Delete(Id),
    Export(Box<Export>),
    SaveCode(CodeFile),
    /// Reads the files, folders and globs on this line, as it was typed or dropped.
    Attach(String),
    AttachMentions(Vec<String>),
    /// Runs a command in the user's shell, to attach its output.
    RunCommand(String),
    /// Finds the files that fuzzily match this text. An empty text also has the working folder listed afresh.
    FindFiles(String),
    Reread(Vec<Attachment>),
    ListPersonas,
    LoadPersona(String),
    /// Checks whether this line is the path of a file.
    CheckPath(String),
    /// Checks whether this paste is nothing but the paths of pictures.
    CheckDrop(String),
    ReadPictures(PictureSource),
    Copy(String),
    EditDraft(String),
    SetMouse(bool),
    SaveReadAhead(bool),
    SaveAutoCompact(bool),
    SaveTheme(String),
    SaveSettings {
        model: String,
        settings: Settings,
    },
    Redraw,
    Suspend,
    /// Ends the program with this exit status.
    Exit(u8),
}

#[derive(Clone, Debug, PartialEq)]
pub enum PictureSource {
    Clipboard,
    /// The paths of files, as they were dropped on the terminal.
    Files(String),
}

/// A code block that is to be written to a file.
#[derive(Clone, Debug, PartialEq)]
pub struct CodeFile {
    pub path: String,
    pub text: String,
    pub overwrite: bool,
}

#[derive(Debug)]
pub enum Written {
    Done,
    /// Nothing was written, because the file exists.
    Exists,
    Failed(Diagnostic),
}
