"""The migration from format 2: the pieces, the helper and the ε of a masked fleet."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("fleet", sa.Column("helper", sa.LargeBinary))
    op.add_column("fleet", sa.Column("epsilon", sa.Double))
    op.add_column("fleet", sa.Column("whitening", sa.LargeBinary))
    op.add_column("fleet", sa.Column("directions", sa.Integer))
    op.create_table(
        "pieces",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("family", sa.Text, nullable=False),
        sa.Column("id", sa.LargeBinary, nullable=False),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("task", sa.Integer, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("key", sa.Text),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("dropped", sa.Boolean, nullable=False),
        sa.Column("views", sa.Integer, nullable=False),
        sa.Column("images", sa.Integer, nullable=False),
        sa.Column("batch", sa.LargeBinary),
        sa.Column("batch_pieces", sa.Integer, nullable=False),
        sa.Column("label", sa.LargeBinary, nullable=False),
        sa.Column("box", sa.LargeBinary, nullable=False),
        sa.Column("masked", sa.LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("pieces_by_id", "pieces", ["family", "id"])
    op.create_index("pieces_by_state", "pieces", ["state", "family"])
    op.create_index("pieces_by_batch", "pieces", ["batch"])
    op.execute("UPDATE fleet SET format = 3")
