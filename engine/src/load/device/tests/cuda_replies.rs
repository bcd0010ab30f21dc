//! Whole requests on CUDA, whose tokens are chosen on the device.

use sconce_protocol::{
    BenchPlan, Event, FinishReason, Message, Outcome, ReplyOptions, Request, Role, TokenChoice, Usage,
};

use super::*;
use crate::backend::cuda::tests::{IDLE, LAST_WATCH, kernel_cache};
use crate::{Control, Engine};

#[derive(Default)]
struct Session {
    engine: Engine,
    choices: Vec<TokenChoice>,
    diagnostics: Vec<Diagnostic>,
}

impl Session {
    fn with(case: &str) -> Self {
        let (folder, mut options, mut session) = (TempDir::new().unwrap(), options(Device::Cuda), Self::default());
        options.kernel_cache = Some(kernel_cache());
        let outcome = session.run(Request::Load { path: assemble::assemble(case, folder.path()), options });
        assert!(matches!(outcome, Outcome::Loaded(_)), "{:?}", session.diagnostics);
        session
    }

    fn run(&mut self, request: Request) -> Outcome {
        self.engine.run(request, &Control::default(), |event| match event {
            Event::Token(choice) => self.choices.push(choice),
            Event::Diagnostic(diagnostic) => self.diagnostics.push(diagnostic),
            _ => {}
        })
    }

    fn reply(&mut self, options: &ReplyOptions) -> (FinishReason, Usage) {
        let messages = vec![Message::new(Role::User, "abc abc")];
        match self.run(Request::Reply { messages, options: options.clone() }) {
            Outcome::Replied { finish_reason, usage } => (finish_reason, usage),
            outcome => panic!("{outcome:?}: {:?}", self.diagnostics),
        }
    }
}

fn reply_options(tokens: usize, temperature: f32, top_k: u64, top_p: f32, penalty: f32) -> ReplyOptions {
    let mut options = ReplyOptions::default();
    (options.max_tokens, options.token_probabilities) = (Some(tokens), true);
    let sampling = &mut options.sampling;
    (sampling.temperature, sampling.top_k, sampling.top_p) = (Some(temperature), Some(top_k), Some(top_p));
    (sampling.repeat_penalty, sampling.xtc_probability, sampling.seed) = (Some(penalty), Some(0.5), Some(1));
    options
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_reply_equals_that_of_the_host_which_samples_once_a_kernel_has_failed() {
    let mut on_device = Session::with("llama");
    IDLE.set(Some("sample_survey"));
    let mut on_host = Session::with("llama");
    IDLE.set(None);
    let blames_sampler = |it: &Diagnostic| it.code == Code::KernelFallback && it.message.contains("sample_");
    assert!(on_host.diagnostics.iter().any(blames_sampler) && !on_device.diagnostics.iter().any(blames_sampler));

    let mut windowed = reply_options(10, 0.0, 0, 1.0, 1.3);
    let sampling = &mut windowed.sampling;
    (sampling.presence_penalty, sampling.frequency_penalty, sampling.penalty_window) = (Some(0.5), Some(0.4), Some(4));
    let mut accepted = 0;
    for options in [
        reply_options(60, 0.0, 0, 1.0, 1.0),
        reply_options(10, 0.8, 20, 0.9, 1.3),
        reply_options(10, 1.2, 0, 0.9, 1.3),
        reply_options(10, 1.0, 0, 1.0, 2.0),
        windowed,
    ] {
        let [(_, device), (_, host)] = [&mut on_device, &mut on_host].map(|session| session.reply(&options));
        assert!(device.sampling_time.is_zero() && !host.sampling_time.is_zero());
        assert_eq!((device.completion_tokens, device.accepted_tokens), (host.completion_tokens, host.accepted_tokens));
        accepted += device.accepted_tokens;
    }
    assert!(accepted > 0 && on_device.choices.len() == 100, "{accepted} of {}", on_device.choices.len());
    for (device, host) in on_device.choices.iter().zip(&on_host.choices) {
        let [device, host] = [device, host].map(|it| [&it.chosen].into_iter().chain(&it.alternatives));
        for (device, host) in device.zip(host) {
            assert_eq!(device.text, host.text);
            assert!((device.probability / host.probability - 1.0).abs() < 1e-4);
        }
    }
}

/// What `work` costs for eight more tokens: waits, graphs, launches, allocations, and bytes read.
fn cost_of_eight_tokens(work: impl Fn(&mut Session, usize)) -> [usize; 5] {
    let [fewer, more] = [8, 16].map(|tokens| {
        work(&mut Session::with("llama"), tokens);
        let counts = LAST_WATCH.take().final_counts;
        [counts.waits, counts.graph_launches, counts.launches, counts.allocations, counts.read_bytes]
    });
    std::array::from_fn(|place| more[place] - fewer[place])
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_token_takes_one_graph_and_one_wait_and_sends_back_only_its_answer() {
    let in_a_reply = cost_of_eight_tokens(|session, tokens| {
        let mut options = reply_options(tokens, 0.8, 0, 0.9, 1.3);
        options.speculate = Some(false);
        assert_eq!(session.reply(&options).1.completion_tokens, tokens);
    });
    let in_a_benchmark = cost_of_eight_tokens(|session, tokens| {
        let mut plan = BenchPlan::default();
        (plan.prompt, plan.generate, plan.depth, plan.repeats) = (0, tokens, 0, 1);
        assert!(matches!(session.run(Request::Bench(plan)), Outcome::Benched(_)));
    });
    // The model's launches, and then the sampler's three or two.
    assert_eq!([in_a_reply, in_a_benchmark], [3, 2].map(|sampler| [8, 8, 8 * (15 + sampler), 0, 8 * 184]));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn logits_that_are_not_finite_end_the_reply() {
    let mut session = Session::with("tensor-nan");
    assert_eq!(session.reply(&reply_options(5, 0.8, 20, 0.9, 1.3)).0, FinishReason::Error);
    assert_eq!(session.diagnostics.pop().map(|it| it.code), Some(Code::NonFiniteLogits));
    assert!(session.choices.is_empty());
}
