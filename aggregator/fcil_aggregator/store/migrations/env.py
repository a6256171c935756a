"""The script that Alembic runs, inside the transaction that `state_folder.migrate` has opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
