//! A checked way to say once that a struct is `Send` and `Sync`.

/// Implements `Send` and `Sync` for a struct, and fails to compile unless every field is named and is both.
///
/// The compiler would derive them, but anew under each set of generic bounds, through every type that the struct
/// reaches. For the structs that reach the whole node, that is a third of the time that it takes to check the crate.
macro_rules! send_and_sync {
    ($name:ident { $($field:ident),+ $(,)? }) => {
        #[allow(unsafe_code)]
        const _: () = {
            // SAFETY: `_every_field` compiles only if all the fields are `Send`, which is the compiler's own rule.
            unsafe impl Send for $name {}
            // SAFETY: The same holds for `Sync`.
            unsafe impl Sync for $name {}

            fn _every_field($name { $($field),+ }: &$name) {
                fn is_both(_: &(impl Send + Sync)) {}
                $(is_both($field);)+
            }
        };
    };
}

pub(crate) use send_and_sync;
