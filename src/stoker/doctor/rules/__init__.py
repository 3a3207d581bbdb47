"""One module a family of rules. `docs/doctor.md` describes each rule."""
