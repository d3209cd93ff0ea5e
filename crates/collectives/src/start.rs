//! Starts a collective so that it advances unpolled: on data that it owns, or on copies of short slices.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::{cast_slice, cast_slice_mut};
use rankwire_core::transport::copy_short;
use rankwire_core::{Element, Step};
use smallvec::SmallVec;

/// The longest slice that is copied in and out. That then costs less than one message.
pub(crate) const MAX_SHORT_BYTES: usize = 1 << 10;

pub(crate) type ShortCopy<T> = SmallVec<T, 4>;

#[inline(always)]
pub(crate) fn is_short<T>(slice: &[T]) -> bool {
    size_of_val(slice) <= MAX_SHORT_BYTES
}

/// The future that evaluates `$body` with the exchange that `$begun` holds, in the table of started operations.
macro_rules! start_owned {
    ($begun:expr, |$exchange:ident| $body:expr) => {
        rankwire_core::Exchange::start($begun, move |mut owned| async move {
            let result = {
                let mut exchange = owned.resume();
                let $exchange = &exchange;
                let result = $body;
                exchange.finish(result)
            };
            (result, owned.release())
        })
    };
}

/// The future that evaluates `$body` on the slices `$input` and `$output`, and then returns `$output`. If they are
/// short, `$body` gets copies, of the `$counts` too.
macro_rules! start_on_slices {
    ($begun:expr, [$($input:ident),*], $output:ident, [$($counts:ident),*], |$exchange:ident| $body:expr) => {{
        let begun = $begun;
        if $($crate::start::is_short($input) &&)* $crate::start::is_short($output) {
            $(let $input = $crate::start::ShortCopy::from($input);)*
            $(let $counts = $crate::start::ShortCopy::from($counts);)*
            let mut copy = $crate::start::ShortCopy::from(&*$output);
            let started = $crate::start::start_owned!(begun, |$exchange| {
                $(let $input = &$input[..];)*
                $(let $counts = &$counts[..];)*
                let $output = &mut copy[..];
                let result: rankwire_core::Step = $body;
                result.map(|()| copy)
            });
            $crate::start::SliceCall::Short(started, $output)
        } else {
            $crate::start::SliceCall::Long(Box::pin(async move {
                let mut exchange = begun?;
                let $exchange = &exchange;
                let result: rankwire_core::Step = $body;
                exchange.finish(result).map(|()| $output)
            }))
        }
    }};
}

pub(crate) use {start_on_slices, start_owned};

pub(crate) enum SliceCall<'a, F, T> {
    /// The call on copies, and the slice for its result.
    Short(F, &'a mut [T]),
    Long(Pin<Box<dyn Future<Output = Step<&'a mut [T]>> + Send + 'a>>),
}

impl<'a, T: Element, F: Future<Output = Step<ShortCopy<T>>> + Unpin> Future for SliceCall<'a, F, T> {
    type Output = Step<&'a mut [T]>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.get_mut() {
            SliceCall::Short(call, output) => {
                let copy = ready!(Pin::new(call).poll(cx))?;
                copy_short(cast_slice_mut(output), cast_slice(&copy));
                Poll::Ready(Ok(std::mem::take(output)))
            }
            SliceCall::Long(call) => call.as_mut().poll(cx),
        }
    }
}

/// Applies `convert` to the result of a call that succeeds. Unlike an `async` block, it holds the call only once.
#[inline(always)]
pub(crate) fn map_output<T, U>(
    mut call: impl Future<Output = Step<T>> + Unpin,
    mut convert: impl FnMut(T) -> Step<U>,
) -> impl Future<Output = Step<U>> {
    std::future::poll_fn(
        #[inline(always)]
        move |cx| Poll::Ready(convert(ready!(Pin::new(&mut call).poll(cx))?)),
    )
}
