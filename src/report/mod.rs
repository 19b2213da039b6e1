//! Self-contained HTML reports, and comparisons of runs.

mod audit;
pub mod comparison;
mod gallery;
mod page;
mod plots;
mod run;

pub use audit::write_audit_page;
pub use gallery::Gallery;
pub use run::write_run_report;
