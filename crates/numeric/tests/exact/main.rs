//! Results against an exact reference. Tests for a SIMD level that this CPU lacks are reported as ignored.

mod reference;
mod scalars;
mod slices;

use libtest_mimic::{Arguments, Trial};
use rankwire_numeric::{SimdLevel, bf16, f16};

use crate::reference::Reference;

/// Pairs each function with its name.
macro_rules! named {
    ($module:ident: $($name:ident $(<$element:ty>)?),+ $(,)?) => {
        [$((concat!(stringify!($module), "::", stringify!($name)), $module::$name $(::<$element>)? as _)),+]
    };
}

fn trial(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

fn trials_for<T: Reference>(element: &str, arguments: &Arguments) -> Vec<Trial> {
    let once: [(_, fn()); _] = named!(scalars:
        every_value_converts_to_every_type<T>,
        f64_rounds_once_at_every_boundary<T>,
        integers_round_once_at_every_boundary<T>,
        operators_are_correctly_rounded<T>,
    );
    let each_level: [(_, fn(SimdLevel)); _] = named!(slices:
        widens_every_value<T>,
        narrows_every_value_and_boundary<T>,
        a_nan_leaves_its_neighbours_alone<T>,
        arithmetic_is_correctly_rounded<T>,
        any_length_and_alignment_works<T>,
        long_outputs_may_start_anywhere<T>,
        sums_keep_their_bound_and_their_bits<T>,
        sums_count_every_term<T>,
        run_inlines_conversions_unchanged<T>,
    );
    let mut trials = Vec::from(once.map(|(name, test)| trial(format!("{name}::{element}"), test)));
    // Asking for the ignored tests means the long ones: a missing level still cannot run.
    let runs_ignored = arguments.ignored || arguments.include_ignored;
    for level in SimdLevel::ALL.into_iter().filter(|level| level.is_available() || !runs_ignored) {
        let on_level = |name, test: fn(SimdLevel)| trial(format!("{name}::{element}::{level}"), move || test(level));
        trials.extend(each_level.map(|(name, test)| on_level(name, test).with_ignored_flag(!level.is_available())));
        let long = on_level("long::narrows_every_f32_magnitude", slices::narrows_every_f32_magnitude::<T>);
        trials.push(long.with_ignored_flag(true));
    }
    trials
}

fn main() {
    let arguments = Arguments::from_args();
    let plain: [(_, fn()); _] = named!(scalars: known_values, bf16_underflow_rounds_once);
    let mut trials = Vec::from(plain.map(|(name, test)| trial(name.to_owned(), test)));
    trials.extend(trials_for::<f16>("f16", &arguments));
    trials.extend(trials_for::<bf16>("bf16", &arguments));
    libtest_mimic::run(&arguments, trials).exit();
}
