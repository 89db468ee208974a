//! Log events, for a program that is not written in Rust.

use std::ffi::{c_char, c_void};
use std::fmt::{self, Write};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::arguments::required;
use super::call::{c_string, call, fw_status};
use crate::{Error, Result};

/// Gets an event, on any thread, and must not call farwrite. The levels are 1 error, 2 warn, 3 info, 4 debug, 5 trace.
pub type fw_log_handler = Option<extern "C" fn(context: *mut c_void, level: u32, message: *const c_char)>;

const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];

struct Forward<F>(F);

impl<S: Subscriber, F: Fn(u32, &str) + 'static> Layer<S> for Forward<F> {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = LogLine::default();
        event.record(&mut line);
        let level = (1..).zip(LEVELS).find(|(_, level)| level == event.metadata().level());
        self.0(level.map_or(1, |(number, _)| number), &(line.message + &line.fields));
    }
}

#[derive(Default)]
struct LogLine {
    message: String,
    fields: String,
}

impl Visit for LogLine {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

/// Sends the events up to `level` to `handler`, for the rest of the process's life.
pub(super) fn forward(level: u32, handler: impl Fn(u32, &str) + Send + Sync + 'static) -> Result<()> {
    let most = LEVELS.get((level as usize).wrapping_sub(1));
    let most = most.ok_or_else(|| Error::InvalidArgument(format!("a log level is from 1 to 5, not {level}")))?;
    let subscriber = tracing_subscriber::registry().with(LevelFilter::from_level(*most)).with(Forward(handler));
    tracing::subscriber::set_global_default(subscriber)
        .map_err(|_| Error::InvalidArgument("the log has a handler already".into()))
}

/// Sends the events up to `level` to `handler`. Call it once, before the first node starts.
#[unsafe(no_mangle)]
pub extern "C" fn fw_set_log_handler(handler: fw_log_handler, context: *mut c_void, level: u32) -> fw_status {
    call(|| {
        let (handler, context) = (required(handler, "the handler")?, context.expose_provenance());
        forward(level, move |level, message| {
            handler(std::ptr::with_exposed_provenance_mut(context), level, c_string(message).as_ptr());
        })
    })
}
